# mnist_cnn, with the norms of its gradients in metrics.jsonl and TensorBoard.
_BASE_: mnist_cnn
PLUGINS: [hook.py]
OUTPUT_DIR: output/gradient_norms
HOOKS:
  - {NAME: gradient_norms, ARGS: {depth: 2}}
