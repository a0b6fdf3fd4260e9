# From the repository's root: axolotl train configs/axolotl/qwen2_5_lora.yaml
plugins:
  - servable_lora.AxolotlPlugin

base_model: Qwen/Qwen2.5-7B-Instruct
chat_template: chatml
eot_tokens: ["<|im_end|>"]

adapter: lora
lora_r: 32
lora_alpha: 64
lora_target_linear: true

datasets:
  - path: configs/data/pirate.jsonl
    type: chat_template
sequence_len: 1024

output_dir: runs/qwen2_5_axolotl
micro_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
num_epochs: 10
bf16: auto
save_steps: 10
save_total_limit: 2
