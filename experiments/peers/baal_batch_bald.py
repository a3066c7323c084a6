"""Time baal's BatchBALD.

Usage: python baal_batch_bald.py LOGITS.npy COUNT LABELLINGS
"""

import json
import sys
import time

import numpy as np
from baal.active.heuristics import BatchBALD
from scipy.special import softmax

logits, count, labellings = np.load(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
probabilities = np.ascontiguousarray(softmax(logits, -1).transpose(1, 2, 0))
# It draws num_draw labellings from each member, and picks one more than num_samples.
heuristic = BatchBALD(num_samples=count - 1, num_draw=labellings // len(logits))
heuristic.compute_score(probabilities[:50])
start = time.perf_counter()
scores = heuristic.compute_score(probabilities)
print(json.dumps({"seconds": time.perf_counter() - start, "picks": scores.nonzero()[0].tolist()}))
