# What a model's published config has and its config class lacks by default. For a model with remote code, these are
# set on a Llama config. Only the structure matters: sizes do not change which layers there are.
# A list gives several configs, whose layers are recorded together. `config_class` names transformers' class to start
# from, `needs_tokenizer` says that the model looks a token up as it is built, and `pooling_runner` that it is served with
# `--runner pooling`.

.parts:
  - &qwen2 {model_type: qwen2, architectures: [Qwen2ForCausalLM], num_hidden_layers: 2}
  - &qwen3 {model_type: qwen3, architectures: [Qwen3ForCausalLM], num_hidden_layers: 2}
  - &llama {model_type: llama, architectures: [LlamaForCausalLM], num_hidden_layers: 2}
  - &mistral {model_type: mistral, architectures: [MistralForCausalLM], num_hidden_layers: 2}
  - &internlm2 {model_type: llama, architectures: [InternLM2ForCausalLM], num_hidden_layers: 2, bias: false}
  - &qwen3_moe {model_type: qwen3_moe, architectures: [Qwen3MoeForCausalLM], num_hidden_layers: 2, num_experts: 8}
  - &deepseek {model_type: deepseek_v2, architectures: [DeepseekV2ForCausalLM], num_hidden_layers: 2,
      first_k_dense_replace: 1, num_experts_per_tok: 2, n_routed_experts: 8, n_group: 1, topk_group: 1,
      qk_nope_head_dim: 0, qk_rope_head_dim: 0, q_lora_rank: null}
  - &nemotron_h {model_type: nemotron_h, architectures: [NemotronHForCausalLM], num_hidden_layers: 4}
  - &siglip {model_type: siglip_vision_model, num_hidden_layers: 2}
  - &intern_vit {hidden_size: 1024, intermediate_size: 4096, num_attention_heads: 16, num_hidden_layers: 2,
      image_size: 448, patch_size: 14, qkv_bias: true, qk_normalization: false, norm_type: layer_norm,
      layer_norm_eps: 1.0e-6, initializer_factor: 1.0, hidden_act: gelu}
  - &internvl {needs_tokenizer: true, force_image_size: 448, downsample_ratio: 0.5, ps_version: v2, select_layer: -1,
      vision_config: *intern_vit, text_config: *qwen2}
  - &mla {q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
  - &experts {num_experts: 8, num_experts_per_tok: 2, num_shared_experts: 1, moe_intermediate_size: 256,
      first_k_dense_replace: 1, norm_topk_prob: true}
  - &pangu {<<: *experts, n_routed_experts: 8, n_shared_experts: 1, routed_scaling_factor: 1.0}
  - &bailing {<<: *experts, embedding_dropout: 0.0, use_bias: false, use_qkv_bias: false}
  - &ocr {needs_tokenizer: true, text_config: *deepseek, vision_config: {image_size: 1024}, tile_tag: 2D, global_view_pos: head,
      projector_config: {projector_type: linear, input_dim: 2048, n_embed: 1280, depth: 1, token_pooling: false}}
  - &minicpmv {version: 2.6, query_num: 64, drop_vision_last_layer: false, vision_config: *siglip}
  - &nemotron_vl {needs_tokenizer: true, config_class: LlamaConfig,
      force_image_size: 512, downsample_ratio: 0.5, ps_version: v2, patch_size: 16, vit_hidden_size: 1280,
      projector_hidden_size: 4096, template: none, image_tag_type: internvl, text_config: *nemotron_h,
      norm_mean: [0.5, 0.5, 0.5], norm_std: [0.5, 0.5, 0.5],
      vision_config: {patch_size: 16, preferred_resolution: [512, 512], args: {model: vit_small_patch16_224}}}
  - &longcat {mla_scale_q_lora: true, mla_scale_kv_lora: true, zero_expert_type: identity, num_layers: 2}
  - &whisper {model_type: whisper, encoder_layers: 2}
  - &voxtral {text_config: *llama, audio_config: {model_type: whisper, encoder_layers: 2, downsample_factor: 4,
      window_size: 400, hop_length: 160, sampling_rate: 16000, is_causal: false, encoder_head_dim: 64}}
  - &bidirectional {pooling: avg}
  - &nemotron_siglip {<<: *internvl, pooling: avg, vision_config: *siglip, text_config: *llama, llm_config: *llama,
      vit_hidden_size: 768, projector_hidden_size: 4096, img_context_token_id: 1}
  - &qwen3_asr {config_class: Qwen3ASRConfig, audio_config: {conv_chunksize: 500}}
  - &qwen4 {output_gate_type: sigmoid}

AliceAIForCausalLM: {<<: *experts, kda_allow_negative_eigenvalues: false, router_score_function: sigmoid,
    router_bias_correction: true, block_attn_res_block_size: 2, shared_expert_intermediate_size: 256,
    num_hidden_layers: 2, layer_types: [linear_attention, full_attention], linear_conv_kernel_dim: 4,
    linear_key_head_dim: 128, linear_value_head_dim: 128, linear_num_key_heads: 16, linear_num_value_heads: 16}
BailingMoeForCausalLM: *bailing
BailingMoeV2ForCausalLM: *bailing
BertSpladeSparseEmbeddingModel: {config_class: BertConfig}
BgeM3EmbeddingModel: {config_class: XLMRobertaConfig, position_embedding_type: absolute}
ColQwen3_5: {retrieval_attention_contract: causal}
DeciLMForCausalLM: {num_hidden_layers: 1, block_configs: [{attention: {no_op: false, n_heads_in_group: 8},
    ffn: {no_op: false, ffn_mult: 2.5}}]}
DeepseekForCausalLM: {config_class: LlamaConfig}
DeepseekV3BidirectionalModel: {pooling_runner: true}
DeepseekOCR2ForCausalLM: *ocr
DeepseekOCRForCausalLM: *ocr
DotsOCRForCausalLM: {config_class: Qwen2Config, vision_config: {embed_dim: 1536, hidden_size: 1536,
    intermediate_size: 4224, num_hidden_layers: 2, num_attention_heads: 12, num_channels: 3, patch_size: 14,
    spatial_merge_size: 2, temporal_patch_size: 1, rms_norm_eps: 1.0e-5, use_bias: false, post_norm: true}}
Eagle2_5_VLForConditionalGeneration: {<<: *internvl, vision_config: *siglip}
Ernie4_5_VLMoeForConditionalGeneration: {config_class: LlamaConfig, needs_tokenizer: true, pixel_hidden_size: 1280,
    spatial_conv_size: 2, temporal_conv_size: 2, use_temporal_conv: true, im_patch_id: 1, moe_num_experts: [8, 8],
    moe_intermediate_size: [256, 128], moe_k: 2, moe_layer_start_index: [1, 1], moe_layer_end_index: [7, 7],
    moe_layer_interval: 1, moe_num_shared_experts: 2,
    vision_config: {depth: 2, embed_dim: 1280, hidden_size: 1280, in_channels: 3, mlp_ratio: 4, num_heads: 16,
      patch_size: 14, spatial_merge_size: 2, hidden_act: quick_gelu}}
Gemma2Model: {pooling_runner: true}
GLM4VForCausalLM: {padded_vocab_size: 32000, num_layers: 2, ffn_hidden_size: 13696, kv_channels: 128, rmsnorm: true,
    add_bias_linear: false, add_qkv_bias: true, apply_residual_connection_post_layernorm: false, hidden_dropout: 0.0,
    fp32_residual_connection: false, layernorm_epsilon: 1.0e-5, multi_query_attention: true, multi_query_group_num: 2,
    original_rope: true, post_layer_norm: true, vision_config: {as_dict: true, hidden_size: 1792, num_heads: 16, num_hidden_layers: 2,
      intermediate_size: 15360, hidden_act: gelu, in_channels: 3, patch_size: 14, num_positions: 6401,
      layer_norm_eps: 1.0e-6, dropout_prob: 0.0, scaling_factor: 8}}
Glm5NextForConditionalGeneration: {text_config: {mhc: true, mla_use_nope: true, indexer_rope_interleave: true,
    topk_method: noaux_tc, scoring_func: sigmoid}}
Granite4VisionForConditionalGeneration: {downsample_rate: 1/2, deepstack_layer_map: [[-1, 0]]}
GraniteMoeHybridForCausalLM: {num_hidden_layers: 2, layer_types: [linear_attention, full_attention]}
GteModel: {position_embedding_type: rope, hidden_act: gelu}
GteNewForSequenceClassification: {config_class: GteConfig}
GteNewModel: {config_class: GteConfig}
H2OVLChatModel: {<<: *internvl, text_config: *mistral}
HYV3ForCausalLM: {first_k_dense_replace: 1, expert_hidden_dim: 256, route_norm: true}
InternS1ForConditionalGeneration: {config_class: InternVLConfig, text_config: *qwen3}
InternS2MobiusForConditionalGeneration: {config_class: Qwen3_5MoeConfig, text_config: {num_blocks: 1}}
InternVLChatModel: [*internvl, {<<: *internvl, text_config: *internlm2}, {<<: *internvl, text_config: *qwen3_moe}]
IsaacForConditionalGeneration: {needs_tokenizer: true}
K2HorizonForCausalLM: {<<: *experts, decoder_sparse_step: 1, mlp_only_layers: [0], attention_gate_func: null,
    layernorm_num_groups: 1, moe_gate_bias: false, mova_num_experts: 0, mova_num_experts_per_tok: 0,
    query_key_norm: false, rope_head_dim: 128, router_scaling_factor: 1.0, router_score_func: sigmoid}
Lfm2MoeForCausalLM: {num_hidden_layers: 4, layer_types: [conv, full_attention, conv, full_attention]}
LightOnOCRForConditionalGeneration: {config_class: Mistral3Config, text_config: {architectures: [Qwen3ForCausalLM]}}
Llama_Nemotron_Nano_VL: *nemotron_siglip
LlamaBidirectionalForSequenceClassification: *bidirectional
LlamaBidirectionalModel: *bidirectional
LlamaNemotronVLForSequenceClassification: *nemotron_siglip
LlamaNemotronVLModel: *nemotron_siglip
LongcatFlashForCausalLM: *longcat
LongcatFlashNgramForCausalLM: {<<: *longcat, config_class: LongcatFlashConfig, emb_neighbor_num: 4, emb_split_num: 4,
    ngram_vocab_size_ratio: 2}
MiniCPMO: {<<: *minicpmv, audio_config: *whisper, audio_pool_step: 2, audio_chunk_length: 1.0}
MiniCPMV: *minicpmv
Molmo2ForConditionalGeneration: {config_class: LlamaConfig, image_patch_id: 1,
    text_config: {model_type: qwen3, num_hidden_layers: 2, additional_vocab_size: 128, qkv_bias: false,
      layer_norm_eps: 1.0e-6, rope_theta: 10000.0, use_qk_norm: true, qk_norm_type: qwen3, norm_after: false,
      rope_scaling_layers: null, rope_scaling: null},
    vit_config: {<<: &molmo_vit {hidden_size: 1152, intermediate_size: 4304, num_attention_heads: 16,
      num_key_value_heads: 16, head_dim: 72, hidden_act: silu}, num_hidden_layers: 2, layer_norm_eps: 1.0e-6,
      image_default_input_size: [378, 378], image_patch_size: 14, image_num_pos: 577},
    adapter_config: {<<: *molmo_vit, vit_layers: [-1], pooling_attention_mask: false, text_hidden_size: 4096}}
MolmoForCausalLM: {embedding_size: 32000, qkv_bias: true, attention_layer_norm: false, layer_norm_eps: 1.0e-6,
    layer_norm_type: rms, norm_after: false, weight_tying: false}
NemotronH_Nano_Omni_Reasoning_V3: *nemotron_vl
NemotronH_Nano_VL_V2: *nemotron_vl
NemotronH_Omni_Reasoning_V3: *nemotron_vl
NemotronH_Super_Omni_Reasoning_V3: *nemotron_vl
NVLM_D: *internvl
OlmoHybridForCausalLM: {linear_allow_neg_eigval: false}
PanguProMoEV2ForCausalLM: *pangu
PanguUltraMoEForCausalLM: {<<: [*pangu, *mla]}
Param2MoEForCausalLM: {<<: *experts, rope_theta: 10000.0, score_function: sigmoid}
Phi4MMForCausalLM: {img_processor: null, embd_layer: {audio_embd_layer: {embedding_cls: audio, projection_cls: mlp}},
    audio_processor: {name: cascades, config: {input_size: 80, chunk_size: -1, left_chunk: 18, attention_dim: 256,
    num_blocks: 2, time_reduction: 8, relative_attention_bias_args: {type: t5},
    encoder_embedding_config: {input_size: 80}}}}
PixtralForConditionalGeneration: {text_config: *mistral, vision_config: {hidden_size: 1024, num_channels: 3,
    image_size: 1024, patch_size: 16, intermediate_size: 4096, num_hidden_layers: 2, num_attention_heads: 16,
    rope_theta: 10000.0, image_token_id: 10}}
Plamo3ForCausalLM: {num_hidden_layers: 2, layer_types: [sliding_attention, full_attention], rope_local_theta: 10000.0,
    interleaved_sliding_window: [2048, null]}
QianfanOCRForConditionalGeneration: {<<: *internvl, text_config: {architectures: [Qwen3ForCausalLM]}}
Qwen3_5ForSlotDecision: {config_class: Qwen3_5Config, modeling_overrides: {readout: slot_lm,
    attention: {full_attention: block_bidirectional, linear_attention: causal}}}
Qwen3ASRForcedAlignerForTokenClassification: {<<: *qwen3_asr, classify_num: 10}
Qwen3ASRForConditionalGeneration: *qwen3_asr
Qwen3ASRRealtimeGeneration: *qwen3_asr
Qwen3OmniMoeThinkerForConditionalGeneration: {vision_config: {image_size: 768, apply_vit_abs_pos_embed: true}}
Qwen4ExpForCausalLM: *qwen4
Qwen4ExpForConditionalGeneration: {text_config: *qwen4, vision_config: {deepstack_visual_indexes: []}}
TransformersMoEEmbeddingModel: {config_class: Qwen3MoeConfig}
TransformersMoEForCausalLM: {config_class: Qwen3MoeConfig}
TransformersMoEForSequenceClassification: {config_class: Qwen3MoeConfig}
TransformersMultiModalEmbeddingModel: {config_class: LlavaConfig}
TransformersMultiModalForCausalLM: {config_class: LlavaConfig}
TransformersMultiModalForSequenceClassification: {config_class: Gemma3Config}
TransformersMultiModalForTranscription: {config_class: Qwen2AudioConfig}
TransformersMultiModalMoEForCausalLM: {config_class: Qwen3VLMoeConfig}
UltravoxModel: {vocab_size: 32000, wrapped_model_config: *llama}
VoxtralForConditionalGeneration: *voxtral
XLMRobertaModel: {position_embedding_type: absolute}
