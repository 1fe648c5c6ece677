# The baseline: 100 labelled digits of MNIST, and nothing else.
_BASE_: mnist_cnn
PLUGINS: [fixmatch.py]
OUTPUT_DIR: output/few_labels
DATASETS:
  TRAIN:
    - {NAME: few_labels, ARGS: {per_class: 10, dataset: {NAME: mnist, ARGS: {split: train}}}}
INPUT:
  TRAIN_TRANSFORMS: [{NAME: shift, ARGS: {pixels: 2}}]
SOLVER:
  IMS_PER_BATCH: 20
  BASE_LR: 2e-3
  LR_SCHEDULER: cosine
  MAX_ITER: 1000
  CHECKPOINT_PERIOD: 250
TEST:
  EVAL_PERIOD: 250
