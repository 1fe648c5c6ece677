# The same for photos in any layout of classes, with 8 classes of 4 images in a batch.
_BASE_: config.yaml
OUTPUT_DIR: output/retrieval_folders
DATASETS:
  TRAIN:
    - {NAME: class_split, ARGS: {side: seen, dataset: {NAME: classification, ARGS: {split: train}}}}
  TEST:
    - {NAME: class_split, ARGS: {side: unseen, dataset: {NAME: classification, ARGS: {split: val}}}}
INPUT:
  SIZE: [128, 128]
DATALOADER:
  SAMPLER: {NAME: pk, ARGS: {images_per_class: 4}}
SOLVER:
  IMS_PER_BATCH: 32
TEST:
  IMS_PER_BATCH: 64
