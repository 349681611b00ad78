"""The last steps of classifiers and detectors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import check_positive, check_size


def classify(probabilities: Tensor, classes: list[Any]) -> tuple[str | int, dict[str | int, float]]:
    scores = probabilities.detach().reshape(-1)
    if len(scores) != len(classes):
        raise ValueError(f"it has {len(scores)} probabilities for {len(classes)} classes")
    return classes[int(scores.argmax())], dict(zip(classes, scores.tolist(), strict=True))


def non_maximum_suppression(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_boxes: int,
    score_threshold: float = -math.inf,
    per_class_suppression: bool = False,
    *,
    os: int,
) -> tuple[Tensor, ...]:
    """From iOS 17 on, boxes run along the last axis, and the counts are not returned."""
    if not boxes.ndim == scores.ndim == 3:
        raise ValueError("its boxes and scores must have rank 3")
    if os >= 17:
        boxes, scores = boxes.mT, scores.mT
    if boxes.shape[:2] != scores.shape[:2]:
        raise ValueError("its boxes and scores must have the same numbers of images and of boxes")
    check_positive("max_boxes", [max_boxes])
    check_size([len(boxes), max_boxes, max(4, scores.shape[2])])
    chosen = np.full((len(boxes), max_boxes), -1)
    for image, row in enumerate(chosen):
        kept = _survivors(
            boxes[image].detach().cpu().numpy(),
            scores[image].detach().cpu().numpy(),
            iou_threshold,
            score_threshold,
            max_boxes,
            per_class_suppression,
        )
        row[: len(kept)] = kept
    indices = torch.from_numpy(chosen).to(boxes.device)
    is_used = indices >= 0
    boxes, scores = (
        torch.where(is_used[..., None], t.take_along_dim(indices.clamp(min=0)[..., None], 1), 0.0)
        for t in (boxes, scores)
    )
    return (boxes.mT, scores.mT, indices) if os >= 17 else (boxes, scores, indices, is_used.sum(1))


def _survivors(
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float,
    score_threshold: float,
    limit: int,
    per_class: bool,
) -> list[int]:
    """Greedy suppression in one image. A box has the score and class of its best class."""
    best, classes = scores.max(1), scores.argmax(1)
    low, high = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
    areas = boxes[:, 2] * boxes[:, 3]
    ranked = np.argsort(-best, kind="stable")
    # As in the reference that coremltools tests Core ML against, the best box is kept
    # even when it is below the threshold.
    waiting = ranked[: max(1, np.count_nonzero(best >= score_threshold))]
    kept: list[int] = []
    while waiting.size and len(kept) < limit:
        box, rest = waiting[0], waiting[1:]
        kept.append(int(box))
        sides = np.minimum(high[box], high[rest]) - np.maximum(low[box], low[rest])
        shared = sides.clip(min=0).prod(1)
        suppressed = shared > iou_threshold * (areas[box] + areas[rest] - shared)
        if per_class:
            suppressed &= classes[rest] == classes[box]
        waiting = rest[~suppressed]
    return kept
