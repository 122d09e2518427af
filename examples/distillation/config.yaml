name: distillation
code: distillation.py
data: {type: npz, train: ../digits/digits.npz, validation_fraction: 0.2}
model: {type: python, factory: "distillation:Pair"}
step: {type: python, factory: "distillation:Distil", args: {teacher_epochs: 10, temperature: 4}}
optimizers:
  student: {type: adam, parameters: ["student.*"], learning_rate: 1e-2}
  teacher: {type: adam, parameters: ["teacher.*"], learning_rate: 3e-3}
epochs: 40
batch_size: 64
evaluators: [{type: accuracy}]
