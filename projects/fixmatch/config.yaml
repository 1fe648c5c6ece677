# FixMatch: the same 100 labels, and all of MNIST's training images without theirs.
_BASE_: supervised.yaml
OUTPUT_DIR: output/fixmatch
DATASETS:
  STREAMS:
    unlabelled:
      DATASETS: [{NAME: mnist, ARGS: {split: train}}]
      IMS_PER_BATCH: 60
      TRANSFORMS:
        - NAME: views
          ARGS:
            transforms: [{NAME: shift, ARGS: {pixels: 2}}]
            each: [[], [rand_augment, {NAME: random_erasing, ARGS: {p: 1.0, max_area: 0.15}}]]
SOLVER:
  STEP: fixmatch
