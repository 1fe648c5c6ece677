"""pycocotools, as the reference for scores."""

import copy
import json
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

BOX_NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
KEYPOINT_NAMES = ["AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl"]


def reference_scores(annotations, results, kind, sigmas=None):
    """From two files or their contents, under the names and on the scale of results.json."""
    annotations, results = (
        json.loads(Path(each).read_text()) if isinstance(each, str | Path) else copy.deepcopy(each)
        for each in (annotations, results)
    )
    truth = COCO()
    truth.dataset = {"info": {}, **annotations}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    if sigmas:
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    scores = dict(zip(KEYPOINT_NAMES if kind == "keypoints" else BOX_NAMES, evaluation.stats, strict=True))
    for place, category_id in enumerate(evaluation.params.catIds):
        scores[f"AP-{truth.cats[category_id]['name']}"] = evaluation.eval["precision"][:, :, place, 0, -1].mean()
    return {f"{kind}/{name}": None if value < 0 else 100 * value for name, value in scores.items()}
