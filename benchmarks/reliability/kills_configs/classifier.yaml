# BatchNorm, dropout, and augmentation in floats, an image at a time.
_BASE_: cifar10_cnn
MODEL:
  NAME: classifier
  BACKBONE: {NAME: timm, ARGS: {name: mobilenetv3_small_050, drop_rate: 0.2, drop_path_rate: 0.2}}
INPUT:
  TRAIN_TRANSFORMS: [shift, flip, color_jitter]
SOLVER:
  IMS_PER_BATCH: 32
  OPTIMIZER: adamw
  LR_SCHEDULER: one_cycle
