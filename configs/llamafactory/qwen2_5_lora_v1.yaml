# From the repository's root: USE_V1=1 llamafactory-cli sft configs/llamafactory/qwen2_5_lora_v1.yaml
servable_lora: true

model: Qwen/Qwen2.5-7B-Instruct
template: chatml

peft_config:
  name: lora
  r: 32
  lora_alpha: 64
  target_modules: all

train_dataset: configs/llamafactory/data/pirate_v1.yaml
cutoff_len: 1024

output_dir: runs/qwen2_5_lora_v1
micro_batch_size: 2
learning_rate: 1.0e-4
num_train_epochs: 10
save_steps: 10
save_total_limit: 2
