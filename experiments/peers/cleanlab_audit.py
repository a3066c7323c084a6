"""cleanlab's label quality, from held-out logistic regression as its tutorials do it.

Usage: python cleanlab_audit.py IN.npz OUT.npz
"""

import sys

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

data, found = np.load(sys.argv[1]), {}
features, labels = data["features"], data["labels"]
for c in (1, 10):  # 1 is scikit-learn's default
    model = LogisticRegression(C=c, max_iter=400)
    held_out = cross_val_predict(model, features, labels, cv=5, method="predict_proba")
    for method in ("self_confidence", "normalized_margin"):
        found[f"C={c} {method}"] = 1 - get_label_quality_scores(labels, held_out, method=method)
np.savez(sys.argv[2], **found)
