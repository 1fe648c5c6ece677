# SAM around SGD, on MNIST.
_BASE_: mnist_cnn
PLUGINS: [sam.py]
OUTPUT_DIR: output/sam
SOLVER:
  OPTIMIZER: {NAME: sam, ARGS: {rho: 0.05, base: {NAME: sgd, ARGS: {momentum: 0.9}}}}
  BASE_LR: 0.05
  LR_SCHEDULER: cosine
  PRECISION: fp32
