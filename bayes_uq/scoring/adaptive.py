"""Drawing samples for a row only until its entropy over meanings is settled."""

from collections import Counter
from collections.abc import Sequence

from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import DEFAULT_SAMPLES
from bayes_uq.measures.forecast import forecast_entropy
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.meanings import cluster, led
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.steps import source

FIRST_DRAWS = 3
_TOLERANCE = 0.3  # nats; it halves 10 samples


def forecast(meanings: Sequence[int], total: int) -> tuple[float, float]:
    """The mean and standard deviation of discrete semantic entropy at `total` samples."""
    sizes = tuple(sorted(Counter(meanings).values()))
    return forecast_entropy(sizes, max(total, len(meanings)))


def next_count(meanings: Sequence[int], total: int) -> int:
    """How many samples to have next. It is the present number once the score is settled."""
    count = len(meanings)
    settled = forecast(meanings, total)[1] <= _TOLERANCE
    return count if settled else min(total, count + max(1, count // 4))


@source
async def more_samples(
    evidence: Evidence, samples: list[str], lead: str, settings: Settings, model: Desk, nli: Desk
) -> None:
    """Extends `samples` and `draws` with the ones that a full run would have drawn next."""
    if evidence.row.get("samples"):
        return
    total = settings.samples or DEFAULT_SAMPLES
    while (count := next_count(list(await cluster(nli, led(lead, samples))), total)) > len(samples):
        numbers = range(len(samples), count)
        [drawn] = await model([Query(evidence.row, settings, greedy=False, draws=numbers)])
        evidence["draws"].extend(drawn)
        samples.extend(completion.text for completion in drawn)
