"""The settings that single architectures need, and the vision and audio ones that are swept."""

from . import batches
from .batches import IMAGE_SIZE
from .entry import Entry

_NEEDS_A_BACKBONE = "a draft model for speculative decoding, which runs only on another model's states"
_WAVE_ENCODER = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_DOTS3 = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 16,
    "swa_num_attention_heads": 4,
    **{
        f"swa_{name}": 8
        for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    },
}
_BLT_PART = {"hidden_size_global": 32, "intermediate_size": 48}
_MAMBA = {"mamba_d_head": 16}
TEXT = {
    "bailing_hybrid": Entry(num_experts=4, num_expert_group=1, num_experts_per_token=2),
    "bamba": Entry(**_MAMBA, attn_layer_indices=[1]),
    "blt": Entry(
        encoder_hash_byte_group_size=[3], encoder_config=_BLT_PART, decoder_config=_BLT_PART, use_cache=False
    ),
    "bros": Entry(inputs=batches.tokens_in_boxes, hidden_size=64, num_attention_heads=2),
    "cohere_compass_text": Entry(
        rope_parameters={
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    ),
    "dbrx": Entry(attn_config={"rope_theta": 1e4, "clip_qkv": 8.0}),
    "deepseek_v2": Entry(num_experts_per_tok=2),
    "dory": Entry(
        num_hidden_layers=3, n_input_layers=1, n_recurrent_layers=1, n_output_layers=1, layer_types=None
    ),
    "dots1": Entry(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2),
    "dots3_note_text": Entry(**_DOTS3),
    "esm": Entry(pad_token_id=1, mask_token_id=4),
    "falcon_h1": Entry(**_MAMBA),
    "gemma3n": Entry(excluded="needs timm and torchvision; its text model is gemma3n_text"),
    "gemma3n_text": Entry(num_kv_shared_layers=0, intermediate_size=48),
    "gemma4_assistant": Entry(excluded=_NEEDS_A_BACKBONE),
    "gemma4_unified_assistant": Entry(excluded=_NEEDS_A_BACKBONE),
    "git": Entry(
        inputs=batches.tokens_with(pixel_values=(3, IMAGE_SIZE, IMAGE_SIZE)),
        vision_config={"image_size": IMAGE_SIZE},
    ),
    "gpt_neo": Entry(attention_types=[[["global", "local"], 1]]),
    "granitemoehybrid": Entry(**_MAMBA, layer_types=["linear_attention", "full_attention"]),
    "hunyuan_v1_dense": Entry(head_dim=8),
    "hunyuan_v1_moe": Entry(head_dim=8),
    "jamba": Entry(attn_layer_period=2, attn_layer_offset=1),
    "kolibri1_1": Entry(head_dim=16, index_num_heads=2, kv_source_layers=None, index_pool_size=32),
    "layoutlmv2": Entry(excluded="needs detectron2"),
    "layoutlmv3": Entry(coordinate_size=6, shape_size=4, input_size=IMAGE_SIZE),
    "lfm2_moe": Entry(layer_types=["conv", "full_attention"]),
    "lilt": Entry(hidden_size=48),
    "lxmert": Entry(inputs=batches.question_about_regions, visual_feat_dim=8, num_qa_labels=2),
    "mamba2": Entry(head_dim=16),
    "ministral": Entry(head_dim=8),
    "musicgen": Entry(inputs=batches.codebooks),
    "musicgen_melody": Entry(inputs=batches.codebooks),
    "nemo_speechlm": Entry(text_config={"num_key_value_heads": 2}),
    "nemotron": Entry(num_key_value_heads=2),
    "neomme": Entry(head_dim=16),
    "omniasr": Entry(audio_config=_WAVE_ENCODER),
    "pegasus_x": Entry(block_size=4, num_global_tokens=2),
    "perceiver": Entry(
        d_latents=32, num_latents=8, num_self_attends_per_block=1, max_position_embeddings=batches.LENGTH
    ),
    "qwen4_exp_text": Entry(**_INDEXER),
    "recurrent_gemma": Entry(block_types=["recurrent", "attention"]),
    "reformer": Entry(
        axial_pos_embds_dim=(16, 16),
        axial_pos_shape=(3, 4),
        attn_layers=["local", "lsh"],
        hash_seed=0,
        local_attn_chunk_length=4,
        lsh_attn_chunk_length=4,
        num_buckets=2,
    ),
    "vibevoice_asr": Entry(
        **{
            f"{name}_tokenizer_encoder_config": {
                "num_filters": 2,
                "downsampling_ratios": (2,),
                "depths": (1, 1),
            }
            for name in ("semantic", "acoustic")
        }
    ),
    "voxtral_realtime": Entry(inputs=batches.tokens_with(input_features=(128, 8 * batches.LENGTH))),
    "xlstm": Entry(hidden_size=128, embedding_dim=128, chunk_size=batches.LENGTH, use_cache=False),
    "xmod": Entry(default_language="en_XX"),
    "zamba": Entry(num_hidden_layers=3, layers_block_type=["linear_attention", "hybrid", "hybrid"]),
}


def _images(head: str, inputs: batches.MakeInputs = batches.image_classes, **settings: object) -> Entry:
    return Entry(head, inputs, **{"image_size": IMAGE_SIZE, **settings})


def _patches(head: str, inputs: batches.MakeInputs = batches.image_classes, **settings: object) -> Entry:
    return _images(head, inputs, patch_size=8, **settings)


def _waves(head: str, **settings: object) -> Entry:
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return Entry(head, batches.transcribed_waves, **_WAVE_ENCODER, **positions, **settings)


_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
_TWO_STAGES = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 2}
_PYRAMID = {**_STAGES, "num_attention_heads": [1, 2, 2, 2]}
_TOWERS = {"vision_config": {"image_size": IMAGE_SIZE, "patch_size": 8}}
_VISION = {
    "beit": _patches("BeitForImageClassification", use_relative_position_bias=True),
    "bit": _images("BitForImageClassification", **_STAGES, num_groups=2, embedding_size=8),
    "clip": Entry("CLIPModel", batches.captions, **_TOWERS),
    "convnext": _images("ConvNextForImageClassification", **_STAGES),
    "convnextv2": _images("ConvNextV2ForImageClassification", **_STAGES),
    "cvt": _images(
        "CvtForImageClassification", embed_dim=[8, 12, 24], depth=[1, 2, 3], drop_path_rate=[0.0] * 3
    ),
    "data2vec-vision": _patches("Data2VecVisionForImageClassification"),
    "deit": _patches("DeiTForImageClassification"),
    "dinov2": _patches("Dinov2ForImageClassification"),
    "focalnet": _images("FocalNetForImageClassification", embed_dim=8, depths=[1, 1, 1, 1]),
    "ijepa": _patches("IJepaForImageClassification"),
    "mobilenet_v1": _images("MobileNetV1ForImageClassification", depth_multiplier=0.125),
    "poolformer": _images("PoolFormerForImageClassification", **_STAGES),
    "pvt": _images("PvtForImageClassification", **_PYRAMID),
    "regnet": _images("RegNetForImageClassification", hidden_sizes=[8, 16], depths=[1, 1], groups_width=8),
    "resnet": _images("ResNetForImageClassification", hidden_sizes=[16, 32], depths=[1, 1]),
    "segformer": _images("SegformerForSemanticSegmentation", batches.pixel_classes, **_PYRAMID),
    "siglip": Entry("SiglipModel", batches.captions, **_TOWERS, text_config={"projection_size": 32}),
    "swin": _images("SwinForImageClassification", **_TWO_STAGES),
    "swinv2": _images("Swinv2ForImageClassification", **_TWO_STAGES),
    "timesformer": _patches("TimesformerForVideoClassification", batches.video_classes, num_frames=2),
    "videomae": _patches("VideoMAEForVideoClassification", batches.video_classes, num_frames=2),
    "vit": _patches("ViTForImageClassification"),
    "vit_mae": _patches("ViTMAEForPreTraining", batches.images, decoder_num_hidden_layers=1),
    "vit_msn": _patches("ViTMSNForImageClassification"),
}
_AUDIO = {
    "audio-spectrogram-transformer": Entry(
        "ASTForAudioClassification", batches.spectrogram_classes, max_length=36, num_mel_bins=26
    ),
    "data2vec-audio": _waves("Data2VecAudioForCTC"),
    "hubert": _waves("HubertForCTC"),
    "sew": _waves("SEWForCTC"),
    "sew-d": _waves("SEWDForCTC"),
    "speech_to_text": Entry(
        "Speech2TextForConditionalGeneration", batches.transcribed_frames(24, 80), conv_channels=32
    ),
    "unispeech": _waves("UniSpeechForCTC"),
    "unispeech-sat": _waves("UniSpeechSatForCTC"),
    "wav2vec2": _waves("Wav2Vec2ForCTC"),
    "wav2vec2-bert": Entry("Wav2Vec2BertForCTC", batches.transcribed_frames(24, 160)),
    "wav2vec2-conformer": _waves("Wav2Vec2ConformerForCTC"),
    "wavlm": _waves("WavLMForCTC"),
    "whisper-speech": Entry("WhisperForConditionalGeneration", batches.transcribed_frames(80, 128)),
}
OTHER_MEDIA = {"vision": _VISION, "audio": _AUDIO}
