# classify_r18, in which every class weighs the same however few its images are.
_BASE_: classify_r18
PLUGINS: [sample_weights.py]
OUTPUT_DIR: output/sample_weights
MODEL:
  NAME: weighted_classifier
DATASETS:
  TRAIN:
    - {NAME: class_balanced, ARGS: {dataset: {NAME: classification, ARGS: {split: train}}}}
