lr: 1.0
epochs: 1
api_key: none
