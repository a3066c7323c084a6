"""From a model's name to a folder that holds its files."""

from pathlib import Path

from bayes_uq.errors import InputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

# Repositories often hold the same weights again as pickles, ONNX or GGUF.
_NEEDED = [
    "config.json",
    "generation_config.json",
    WEIGHTS,
    INDEX,
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.txt",
    "1_Pooling/config.json",  # sentence-transformers
    "2_Dense/config.json",
]


def find_folder(name: str | Path) -> Path:
    """A local folder as it is; for a hub id, its cached snapshot, downloaded if incomplete."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if isinstance(name, Path) or path.is_file() or name.startswith((".", "/", "~")):
        raise InputError(f"{name} is not a folder. Give the folder that holds config.json.")

    # Imported here, so that a local folder does not pay for the HTTP client's import.
    from huggingface_hub import errors, snapshot_download

    try:
        try:
            folder = Path(snapshot_download(name, allow_patterns=_NEEDED, local_files_only=True))
            # Other tools may have cached only the config or the tokeniser.
            if any((folder / weights).is_file() for weights in (WEIGHTS, INDEX)):
                return folder
        except errors.LocalEntryNotFoundError:
            pass
        return Path(snapshot_download(name, allow_patterns=_NEEDED))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling; for a private model, run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"{name} is not a folder, is not fully cached and could not be downloaded: {error}"
        ) from error
