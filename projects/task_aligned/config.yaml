# FCOS, trained by TOOD's task alignment learning.
_BASE_: fcos_r18_small
PLUGINS: [task_aligned.py]
OUTPUT_DIR: output/task_aligned
HOOKS: [task_aligned_warmup]
MODEL:
  # The class's score learns the box's quality, so there is no centre-ness.
  FCOS_HEAD: {ARGS: {centerness: false}}
  ARGS: {score_threshold: 0.04}  # FCOS's 0.2 is for the square root of a score times a centre-ness
  FCOS_MATCHER: {NAME: task_aligned, ARGS: {best: 13, alpha: 1, beta: 6}}
  FCOS_CLASS_LOSS: quality_focal
  FCOS_BOX_LOSS: {NAME: giou, ARGS: {weight: 2}}
