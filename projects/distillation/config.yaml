# A small student learns MNIST from the labels and from mnist_cnn, which has to be trained first.
_BASE_: mnist_cnn
PLUGINS: [step.py, student.py]
OUTPUT_DIR: output/distillation
MODEL:
  NAME: small_student
SOLVER:
  STEP: {NAME: distil, ARGS: {teacher: output/mnist_cnn/model_final.pth, temperature: 4, alpha: 0.5}}
  BASE_LR: 1e-2
  LR_SCHEDULER: cosine
