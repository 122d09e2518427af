name: gan
code: gan.py
devices: {kind: cpu, count: 2, min_count: 1}
data: {type: npz, train: ../digits/digits.npz}
model: {type: python, factory: "gan:networks"}
step: {type: python, factory: "gan:Gan"}
optimizers:
  d: {type: adam, parameters: ["D.*"], learning_rate: 1e-3, betas: [0.5, 0.999]}
  g: {type: adam, parameters: ["G.*"], learning_rate: 1e-3, betas: [0.5, 0.999]}
ema: {decay: 0.99}
epochs: 150
batch_size: 64
listeners:
  - {type: python, factory: "gan:Samples", args: {every_epochs: 10}}
