# Trains on CIFAR-10's first five classes and retrieves among the other five, for a few minutes on a CPU.
PLUGINS: [retrieval.py]
OUTPUT_DIR: output/retrieval
MODEL:
  NAME: triplet_embedding
  BACKBONE: {NAME: resnet18, ARGS: {zero_init_residual: true}}
DATASETS:
  TRAIN:
    - {NAME: class_split, ARGS: {side: seen, dataset: {NAME: cifar10, ARGS: {split: train}}}}
  TEST:
    - {NAME: class_split, ARGS: {side: unseen, dataset: {NAME: cifar10, ARGS: {split: test}}}}
INPUT:
  SIZE: [32, 32]
  TRAIN_TRANSFORMS: [resize, flip, shift]
  TEST_TRANSFORMS: [resize]
DATALOADER:
  SAMPLER: {NAME: pk, ARGS: {images_per_class: 12}}
SOLVER:
  IMS_PER_BATCH: 60
  OPTIMIZER: adamw
  BASE_LR: 1e-3
  LR_SCHEDULER: cosine
  WARMUP_ITERS: 30
  MAX_ITER: 400
TEST:
  EVAL_PERIOD: 400
  IMS_PER_BATCH: 250
