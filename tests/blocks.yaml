PLUGINS: blocks_plugin.py
LOG_INTERVAL: 1
MODEL:
  NAME: fcos
  DEVICE: cpu
  BACKBONE: tiny_stages
  NECK: {ARGS: {channels: 16}}
  FCOS_HEAD: {ARGS: {convs: 1}}
  RETINANET_HEAD: {ARGS: {convs: 1}}
  ROI_BOX_HEAD: {ARGS: {width: 32}}
  ROI_MASK_HEAD: {ARGS: {convs: 1, channels: 8}}
  ROI_KEYPOINT_HEAD: {ARGS: {convs: 1, channels: 8}}
DATASETS:
  ROOT: blocks
  TRAIN: [{NAME: detection, ARGS: {split: train}}]
  TEST: [{NAME: detection, ARGS: {split: val}}]
DATALOADER: {NUM_WORKERS: 0}
INPUT:
  MIN_SIZE_TRAIN: [56, 64]
  MIN_SIZE_TEST: 64
  TRAIN_TRANSFORMS: [resize_short_side, flip]
  TEST_TRANSFORMS: [resize_short_side]
SOLVER:
  IMS_PER_BATCH: 2
  MAX_ITER: 5
  OPTIMIZER: adamw
  PRECISION: fp32
TEST: {IMS_PER_BATCH: 2}
