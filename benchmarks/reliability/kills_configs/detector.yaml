# A detector that samples its regions at random, in a size that takes a fraction of a second a step.
_BASE_: faster_rcnn_r18_small
MODEL:
  ARGS: {candidates: [100, 50], proposals: [50, 20], regions_per_image: 32}
INPUT:
  MIN_SIZE_TRAIN: [64, 80]
  MIN_SIZE_TEST: 64
  TRAIN_TRANSFORMS: [crop, resize_short_side, flip, color_jitter]
