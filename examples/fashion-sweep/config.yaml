# The files are those of Debian's and Ubuntu's dataset-fashion-mnist package.
name: fashion-sweep
devices: {kind: cpu}
data:
  type: idx
  train:
    images: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  validation_fraction: 0.1
model: {type: mlp}
epochs: 8
batch_size: 128
optimizer: {type: adamw}
evaluators: [{type: accuracy}]
checkpoints: {best: {metric: accuracy}}

sweep:
  metric: accuracy
  trials: 20
  prune: asha
  parameters:
    optimizer.learning_rate: {min: 1e-4, max: 1e-1, log: true}
    model.hidden: {values: [[64], [128], [128, 128]]}
    model.dropout: {min: 0, max: 0.5, step: 0.1}
