# Transcribes spoken digits with Whisper. The table has a column of audio paths, and the text.
output: runs/fsdd_whisper
task: speech_recognition
model:
  pretrained: openai/whisper-tiny
data:
  train: data/fsdd/train.csv
  validation: data/fsdd/test.csv
  target: transcript
  language: en
optimizer:
  learning_rate: 5e-5
training:
  epochs: 1
  batch_size: 8
  monitor: wer
