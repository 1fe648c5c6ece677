PLUGINS: toy_plugin.py
LOG_INTERVAL: 1
MODEL: {NAME: toy_net, DEVICE: cpu}
DATASETS:
  TRAIN: [toy]
  TEST: [{NAME: toy, ARGS: {length: 23, seed: 1}}]
DATALOADER: {NUM_WORKERS: 0}
SOLVER:
  IMS_PER_BATCH: 5  # 21 images, so an epoch is five steps and its last batch has one image
  MAX_EPOCHS: 4
  BASE_LR: 0.05
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9}}
  PRECISION: fp32
TEST: {IMS_PER_BATCH: 4}
