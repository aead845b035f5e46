// Written by tests/onnx/test_attributes.py, from the schemas of onnx and ONNX Runtime.

#include "onnx/attribute_table.h"

namespace graphkiln {

std::span<const AttributeRow> attribute_table() {
  // clang-format off
  static constexpr AttributeRow kRows[] = {  // NOLINT(modernize-avoid-c-arrays)
    {"Abs", "consumed_inputs<6:I"},
    {"Add", "axis<7:i broadcast<7:i consumed_inputs<6:I"},
    {"Affine", "alpha beta *"},
    {"AffineGrid", "align_corners:i"},
    {"AllGather", "axis sizes"},
    {"And", "axis<7:i broadcast<7:i"},
    {"ArgMax", "axis:i keepdims:i select_last_index>=12:i"},
    {"ArgMin", "axis:i keepdims:i select_last_index>=12:i"},
    {"Attention", "is_causal:i kv_num_heads:i left_window_size>=25:i q_num_heads:i "
        "qk_matmul_output_mode:i right_window_size>=25:i scale:f softcap:f softmax_precision:i"},
    {"AveragePool", "auto_pad:s ceil_mode>=10:i count_include_pad>=7:i dilations>=19:I "
        "kernel_shape:I pads:I strides:I"},
    {"BatchNormalization", "consumed_inputs<6:I epsilon:f is_test<7:i momentum:f spatial<9:i "
        "training_mode>=14:i"},
    {"Bernoulli", "dtype:i seed:f"},
    {"BitCast", "to:i"},
    {"BitShift", "direction:s"},
    {"BlackmanWindow", "output_datatype:i periodic:i"},
    {"Broadcast", "root"},
    {"Cast", "round_mode>=24:s saturate>=19:i to"},
    {"CastLike", "round_mode>=24:s saturate>=19:i"},
    {"CausalConvWithState", "activation:s dilation>=29:i"},
    {"Ceil", "consumed_inputs<6:I"},
    {"Celu", "alpha:f"},
    {"CenterCropPad", "axes:I"},
    {"Clip", "consumed_inputs<6:I max<11:f min<11:f"},
    {"Col2Im", "dilations:I pads:I strides:I"},
    {"Compress", "axis:i"},
    {"Concat", "axis:i"},
    {"ConcatFromSequence", "axis:i new_axis:i"},
    {"Constant", "sparse_value value value_float value_floats value_int value_ints value_string "
        "value_strings *"},
    {"ConstantOfShape", "value:t"},
    {"Conv", "auto_pad:s dilations:I group:i kernel_shape:I pads:I strides:I block_rows "
        "winograd_tile"},
    {"ConvInteger", "auto_pad:s dilations:I group:i kernel_shape:I pads:I strides:I"},
    {"ConvTranspose", "auto_pad:s dilations:I group:i kernel_shape:I output_padding:I "
        "output_shape:I pads:I strides:I"},
    {"Crop", "border scale *"},
    {"CumProd", "exclusive:i reverse:i"},
    {"CumSum", "exclusive:i reverse:i"},
    {"DFT", "axis<20:i inverse:i onesided:i"},
    {"DeformConv", "dilations:I group:i kernel_shape:I offset_group:i pads:I strides:I"},
    {"DepthToSpace", "blocksize:i mode>=11:s"},
    {"DequantizeLinear", "axis>=13:i block_size>=21:i output_dtype>=23:i"},
    {"DequantizePacked", "format:s output_dtype:i shape:I"},
    {"Div", "axis<7:i broadcast<7:i consumed_inputs<6:I"},
    {"Dropout", "consumed_inputs<6:I is_test<7:i ratio<12:f seed>=12:i"},
    {"DynamicSlice", "*"},
    {"Einsum", "equation:s"},
    {"Elu", "alpha:f consumed_inputs<6:I"},
    {"Equal", "axis<7:i broadcast<7:i"},
    {"Exp", "consumed_inputs<6:I"},
    {"EyeLike", "dtype:i k:i"},
    {"Flatten", "axis:i"},
    {"Floor", "consumed_inputs<6:I"},
    {"GRU", "activation_alpha:F activation_beta:F activations:S clip:f direction:s "
        "hidden_size:i layout>=14:i linear_before_reset>=3:i output_sequence<7:i"},
    {"Gather", "axis:i"},
    {"GatherElements", "axis:i"},
    {"GatherND", "batch_dims>=12:i"},
    {"GeGLU", "approximate:s"},
    {"Gelu", "approximate:s"},
    {"Gemm", "alpha:f beta:f broadcast<7:i transA:i transB:i"},
    {"GlobalLpPool", "p"},
    {"Greater", "axis<7:i broadcast<7:i"},
    {"GridSample", "align_corners:i mode:s padding_mode:s"},
    {"GroupNormalization", "epsilon:f num_groups:i stash_type>=21:i"},
    {"GroupedMatMul", "transB:i"},
    {"HammingWindow", "alpha>=29:f beta>=29:f output_datatype:i periodic:i"},
    {"HannWindow", "output_datatype:i periodic:i"},
    {"HardSigmoid", "alpha:f beta:f consumed_inputs<6:I"},
    {"Hardmax", "axis:i"},
    {"If", "else_branch then_branch"},
    {"ImageDecoder", "pixel_format:s"},
    {"ImageScaler", "bias scale *"},
    {"InstanceNormalization", "consumed_inputs<6:I epsilon:f"},
    {"IsInf", "detect_negative:i detect_positive:i"},
    {"LRN", "alpha:f beta:f bias:f size:i"},
    {"LSTM", "activation_alpha:F activation_beta:F activations:S clip:f direction:s "
        "hidden_size:i input_forget:i layout>=14:i output_sequence<7:i"},
    {"LayerNormalization", "axis epsilon stash_type *"},
    {"LeakyRelu", "alpha:f consumed_inputs<6:I"},
    {"Less", "axis<7:i broadcast<7:i"},
    {"LinearAttention", "chunk_size:i kv_num_heads:i q_num_heads:i scale:f update_rule:s "
        "v_num_heads>=29:i"},
    {"Log", "consumed_inputs<6:I"},
    {"LogCumSumExp", "axis:i"},
    {"LogSoftmax", "axis:i"},
    {"Loop", "body"},
    {"LpNormalization", "axis:i p:i"},
    {"LpPool", "auto_pad:s ceil_mode>=18:i dilations>=18:I kernel_shape:I p pads:I strides:I"},
    {"MatMul", "block_rows"},
    {"Max", "consumed_inputs<6:I"},
    {"MaxPool", "auto_pad:s ceil_mode>=10:i dilations>=10:I kernel_shape:I pads:I "
        "storage_order>=8:i strides:I"},
    {"MaxRoiPool", "pooled_shape:I spatial_scale:f"},
    {"MaxUnpool", "kernel_shape:I pads:I strides:I"},
    {"Mean", "consumed_inputs<6:I"},
    {"MeanVarianceNormalization", "across_channels<9:i axes>=9:I epsilon>=29:f "
        "normalize_variance<9:i"},
    {"MelWeightMatrix", "output_datatype:i"},
    {"Min", "consumed_inputs<6:I"},
    {"Mod", "fmod:i"},
    {"Mul", "axis<7:i broadcast<7:i consumed_inputs<6:I"},
    {"Multinomial", "dtype:i sample_size:i seed:f"},
    {"Neg", "consumed_inputs<6:I"},
    {"NegativeLogLikelihoodLoss", "ignore_index:i reduction:s"},
    {"NonMaxSuppression", "center_point_box:i"},
    {"OneHot", "axis:i"},
    {"Optional", "type"},
    {"Or", "axis<7:i broadcast<7:i"},
    {"PRelu", "consumed_inputs<6:I"},
    {"Pack", "axis:i bits:i group_size:i output_type:i radix:i"},
    {"Pad", "mode:s paddings<2:I pads>=2<11:I value<11:f"},
    {"ParametricSoftplus", "alpha beta *"},
    {"Pow", "axis<7:i broadcast<7:i"},
    {"QLinearConv", "auto_pad:s dilations:I group:i kernel_shape:I pads:I strides:I"},
    {"QuantizeLinear", "axis>=13:i block_size>=21:i output_dtype>=21:i precision>=23:i "
        "saturate>=19:i"},
    {"RMSNormalization", "axis:i epsilon:f stash_type:i"},
    {"RNN", "activation_alpha:F activation_beta:F activations:S clip:f direction:s "
        "hidden_size:i layout>=14:i output_sequence<7:i"},
    {"RandomNormal", "dtype:i mean:f scale:f seed:f shape:I"},
    {"RandomNormalLike", "dtype:i mean:f scale:f seed:f"},
    {"RandomUniform", "dtype:i high:f low:f seed:f shape:I"},
    {"RandomUniformLike", "dtype:i high:f low:f seed:f"},
    {"Range", "stash_type>=27:i"},
    {"Reciprocal", "consumed_inputs<6:I"},
    {"Recv", "dataType destination shape source"},
    {"ReduceL1", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceL2", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceLogSum", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceLogSumExp", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceMax", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceMean", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceMin", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceProd", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"ReduceSum", "axes<13:I keepdims:i noop_with_empty_axes>=13:i"},
    {"ReduceSumSquare", "axes<18:I keepdims:i noop_with_empty_axes>=18:i"},
    {"RegexFullMatch", "pattern:s"},
    {"Relu", "consumed_inputs<6:I"},
    {"Reshape", "allowzero>=14:i consumed_inputs<5:I shape<5:I"},
    {"Resize", "antialias>=18:i axes>=18:I coordinate_transformation_mode>=11:s "
        "cubic_coeff_a>=11:f exclude_outside>=11:i extrapolation_value>=11:f "
        "keep_aspect_ratio_policy>=18:s mode:s nearest_mode>=11:s"},
    {"ReverseSequence", "batch_axis:i time_axis:i"},
    {"RoiAlign", "coordinate_transformation_mode>=16:s mode:s output_height:i output_width:i "
        "sampling_ratio:i spatial_scale:f"},
    {"RotaryEmbedding", "interleaved:i num_heads:i rotary_embedding_dim:i"},
    {"STFT", "onesided:i"},
    {"Scale", "scale *"},
    {"ScaledTanh", "alpha beta *"},
    {"Scan", "body directions<9:I num_scan_inputs:i scan_input_axes>=9:I "
        "scan_input_directions>=9:I scan_output_axes>=9:I scan_output_directions>=9:I"},
    {"Scatter", "axis:i"},
    {"ScatterElements", "axis:i reduction>=16:s"},
    {"ScatterND", "reduction>=16:s"},
    {"Selu", "alpha:f consumed_inputs<6:I gamma:f"},
    {"Send", "destination source"},
    {"SequenceEmpty", "dtype:i"},
    {"SequenceMap", "body"},
    {"Shape", "end>=15:i start>=15:i"},
    {"Shrink", "bias:f lambd:f"},
    {"Sigmoid", "consumed_inputs<6:I"},
    {"SimplifiedLayerNormalization", "axis epsilon stash_type *"},
    {"Slice", "axes<10:I ends<10:I starts<10:I"},
    {"Softmax", "axis:i"},
    {"SoftmaxCrossEntropyLoss", "ignore_index:i reduction:s"},
    {"SpaceToDepth", "blocksize:i mode>=28:s"},
    {"Split", "axis:i num_outputs>=18:i split<13:I"},
    {"SplitToSequence", "axis:i keepdims:i"},
    {"Sqrt", "consumed_inputs<6:I"},
    {"Squeeze", "axes<13:I"},
    {"StringNormalizer", "case_change_action:s is_case_sensitive:i locale:s stopwords:S"},
    {"StringSplit", "delimiter:s maxsplit:i"},
    {"Sub", "axis<7:i broadcast<7:i consumed_inputs<6:I"},
    {"Sum", "consumed_inputs<6:I"},
    {"SwiGLU", "alpha:f"},
    {"Swish", "alpha:f"},
    {"Tanh", "consumed_inputs<6:I"},
    {"TensorScatter", "axis:i mode:s"},
    {"TfIdfVectorizer", "max_gram_length:i max_skip_count:i min_gram_length:i mode:s "
        "ngram_counts:I ngram_indexes:I pool_int64s:I pool_strings:S weights:F"},
    {"ThresholdedRelu", "alpha:f"},
    {"TopK", "axis:i k<10:i largest>=11:i sorted>=11:i"},
    {"Transpose", "perm:I"},
    {"Trilu", "upper:i"},
    {"Unique", "axis:i sorted:i"},
    {"Unpack", "axis:i bits:i group_size:i radix:i"},
    {"Unsqueeze", "axes<13:I"},
    {"Upsample", "height_scale<7:f mode:s scales>=7<9:F width_scale<7:f"},
    {"Xor", "axis<7:i broadcast<7:i"},
    {"ai.graphkiln.AffineSum", "extents reads reads_image sizes writes writes_image"},
    {"ai.graphkiln.Attention", "fill grouped left_window may_round right_window scale softcap "
        "zero_for_nan zero_hidden_rows"},
    {"ai.graphkiln.CacheUpdate", "axis window"},
    {"ai.onnx.ml.Binarizer", "threshold:f"},
    {"ai.onnx.ml.CastMap", "cast_to:s map_form:s max_map:i"},
    {"ai.onnx.ml.CategoryMapper", "cats_int64s:I cats_strings:S default_int64:i "
        "default_string:s"},
    {"ai.onnx.ml.DictVectorizer", "int64_vocabulary:I string_vocabulary:S"},
    {"ai.onnx.ml.FeatureVectorizer", "inputdimensions:I"},
    {"ai.onnx.ml.Imputer", "imputed_value_floats:F imputed_value_int64s:I "
        "replaced_value_float:f replaced_value_int64:i"},
    {"ai.onnx.ml.LabelEncoder", "classes_strings<2:S default_float>=2:f default_int64:i "
        "default_string:s default_tensor>=4:t keys_floats>=2:F keys_int64s>=2:I "
        "keys_strings>=2:S keys_tensor>=4:t values_floats>=2:F values_int64s>=2:I "
        "values_strings>=2:S values_tensor>=4:t"},
    {"ai.onnx.ml.LinearClassifier", "classlabels_ints:I classlabels_strings:S coefficients:F "
        "intercepts:F multi_class:i post_transform:s"},
    {"ai.onnx.ml.LinearRegressor", "coefficients:F intercepts:F post_transform:s targets:i"},
    {"ai.onnx.ml.Normalizer", "norm:s"},
    {"ai.onnx.ml.OneHotEncoder", "cats_int64s:I cats_strings:S zeros:i"},
    {"ai.onnx.ml.SVMClassifier", "classlabels_ints:I classlabels_strings:S coefficients:F "
        "kernel_params:F kernel_type:s post_transform:s prob_a:F prob_b:F rho:F "
        "support_vectors:F vectors_per_class:I"},
    {"ai.onnx.ml.SVMRegressor", "coefficients:F kernel_params:F kernel_type:s n_supports:i "
        "one_class:i post_transform:s rho:F support_vectors:F"},
    {"ai.onnx.ml.Scaler", "offset:F scale:F"},
    {"ai.onnx.ml.TreeEnsemble", "aggregate_function:i leaf_targetids:I leaf_weights:t "
        "membership_values:t n_targets:i nodes_falseleafs:I nodes_falsenodeids:I "
        "nodes_featureids:I nodes_hitrates:t nodes_missing_value_tracks_true:I nodes_modes:t "
        "nodes_splits:t nodes_trueleafs:I nodes_truenodeids:I post_transform:i tree_roots:I"},
    {"ai.onnx.ml.TreeEnsembleClassifier", "base_values:F base_values_as_tensor>=3:t class_ids:I "
        "class_nodeids:I class_treeids:I class_weights:F class_weights_as_tensor>=3:t "
        "classlabels_int64s:I classlabels_strings:S nodes_falsenodeids:I nodes_featureids:I "
        "nodes_hitrates:F nodes_hitrates_as_tensor>=3:t nodes_missing_value_tracks_true:I "
        "nodes_modes:S nodes_nodeids:I nodes_treeids:I nodes_truenodeids:I nodes_values:F "
        "nodes_values_as_tensor>=3:t post_transform:s"},
    {"ai.onnx.ml.TreeEnsembleRegressor", "aggregate_function:s base_values:F "
        "base_values_as_tensor>=3:t n_targets:i nodes_falsenodeids:I nodes_featureids:I "
        "nodes_hitrates:F nodes_hitrates_as_tensor>=3:t nodes_missing_value_tracks_true:I "
        "nodes_modes:S nodes_nodeids:I nodes_treeids:I nodes_truenodeids:I nodes_values:F "
        "nodes_values_as_tensor>=3:t post_transform:s target_ids:I target_nodeids:I "
        "target_treeids:I target_weights:F target_weights_as_tensor>=3:t"},
    {"ai.onnx.ml.ZipMap", "classlabels_int64s:I classlabels_strings:S"},
    {"ai.onnx.preview.FlexAttention", "prob_mod scale:f score_mod softmax_precision:i"},
    {"ai.onnx.preview.training.Adagrad", "decay_factor:f epsilon:f norm_coefficient:f"},
    {"ai.onnx.preview.training.Adam", "alpha:f beta:f epsilon:f norm_coefficient:f "
        "norm_coefficient_post:f"},
    {"ai.onnx.preview.training.Gradient", "xs:S y:s zs:S"},
    {"ai.onnx.preview.training.Momentum", "alpha:f beta:f mode:s norm_coefficient:f"},
    {"com.microsoft.Attention", "do_rotary:i mask_filter_value:f num_heads:i "
        "past_present_share_buffer:i qkv_hidden_sizes:I rotary_embedding_dim:i scale:f "
        "unidirectional:i"},
    {"com.microsoft.BranchwiseRMSNorm", "epsilon:f num_branches:i"},
    {"com.microsoft.CDist", "metric:s"},
    {"com.microsoft.CausalConvWithState", "activation:s channels_last:i dilation:i "
        "input_channel_offset:i input_channels:i ndim:i state_channels_last:i state_length:i "
        "state_update_capacity:i state_window:i"},
    {"com.microsoft.ConvTransposeWithDynamicPads", "auto_pad:s dilations:I group:i "
        "kernel_shape:I output_padding:I strides:I"},
    {"com.microsoft.CropAndResize", "extrapolation_value:f mode:s"},
    {"com.microsoft.DecoderMaskedMultiHeadAttention", "mask_filter_value:f num_heads:i "
        "output_qk:i past_present_share_buffer:i scale:f"},
    {"com.microsoft.DequantizeLinear", "axis:i"},
    {"com.microsoft.DynamicQuantizeLSTM", "activation_alpha:F activation_beta:F activations:S "
        "clip:f direction:s hidden_size:i input_forget:i"},
    {"com.microsoft.EmbedLayerNormalization", "epsilon:f mask_index_type:i"},
    {"com.microsoft.EngramGate", "epsilon:f"},
    {"com.microsoft.FusedConv", "activation:s activation_params:F auto_pad:s dilations:I "
        "group:i kernel_shape:I pads:I strides:I"},
    {"com.microsoft.FusedGemm", "activation:s activation_alpha:f activation_beta:f "
        "activation_gamma:f alpha:f beta:f transA:i transB:i"},
    {"com.microsoft.FusedMatMul", "alpha:f transA:i transB:i transBatchA:i transBatchB:i"},
    {"com.microsoft.GatedDeltaNet", "beta_activation:s chunk_size:i gate_activation:s "
        "gate_lower_bound:f qk_l2_norm:i scale:f state_update_capacity:i update_rule:s"},
    {"com.microsoft.GatedRMSNorm", "activation:s epsilon:f"},
    {"com.microsoft.GatherBlockQuantized", "bits:i block_size:i gather_axis:i quantize_axis:i"},
    {"com.microsoft.GridSample", "align_corners:i mode:s padding_mode:s"},
    {"com.microsoft.GroupQueryAttention", "causal:i do_rotary:i k_norm_epsilon:f k_quant_type:s "
        "kv_cache_bit_width:i kv_num_heads:i local_window_size:i num_heads:i q_norm_epsilon:f "
        "qk_norm_epsilon:f qk_output:i rotary_interleaved:i scale:f sliding_window_cache:i "
        "smooth_softmax:i softcap:f v_quant_type:s"},
    {"com.microsoft.HyperConnectionPostMix", "num_branches:i"},
    {"com.microsoft.HyperConnectionPreMix", "num_branches:i reduction_scale:f"},
    {"com.microsoft.LinearAttention", "chunk_size:i kv_num_heads:i q_num_heads:i scale:f "
        "state_window:i update_rule:s"},
    {"com.microsoft.MRotaryEmbedding", "interleaved:i is_packed_batching:i mrope_layout:i "
        "mrope_section:I num_heads:i rotary_embedding_dim:i scale:f"},
    {"com.microsoft.MatMulBnb4", "K:i N:i block_size:i quant_type:i training_mode:i transB:i"},
    {"com.microsoft.MatMulNBits", "K:i N:i accuracy_level:i bits:i block_size:i "
        "weight_prepacked:i"},
    {"com.microsoft.MoE", "activation_alpha:f activation_beta:f activation_type:s k:i "
        "normalize_routing_weights:i swiglu_fusion:i swiglu_limit:f "
        "swiglu_limit_after_activation:i use_sparse_mixer:i"},
    {"com.microsoft.MoEGroupRouter", "group_topk:i n_group:i router_sentinel:f top_k:i "
        "topk_group:i"},
    {"com.microsoft.MultiHeadAttention", "mask_filter_value:f num_heads:i scale:f "
        "unidirectional:i"},
    {"com.microsoft.MurmurHash3", "positive:i seed:i"},
    {"com.microsoft.NGramHashMapping", "max_ngram_size:i n_head_per_ngram:i pad_id:i "
        "reset_on_eos:i"},
    {"com.microsoft.NGramRepeatBlock", "ngram_size:i"},
    {"com.microsoft.NhwcMaxPool", "auto_pad:s ceil_mode:i dilations:I kernel_shape:I pads:I "
        "strides:I"},
    {"com.microsoft.Pad", "mode:s"},
    {"com.microsoft.QAttention", "do_rotary:i mask_filter_value:f num_heads:i "
        "past_present_share_buffer:i scale:f unidirectional:i"},
    {"com.microsoft.QEmbedLayerNormalization", "epsilon:f"},
    {"com.microsoft.QGemm", "alpha:f transA:i transB:i"},
    {"com.microsoft.QLinearAveragePool", "auto_pad:s ceil_mode:i channels_last:i "
        "count_include_pad:i kernel_shape:I pads:I strides:I"},
    {"com.microsoft.QLinearConcat", "axis:i"},
    {"com.microsoft.QLinearConv", "auto_pad:s channels_last:i dilations:I group:i "
        "kernel_shape:I pads:I strides:I"},
    {"com.microsoft.QLinearGlobalAveragePool", "channels_last:i"},
    {"com.microsoft.QLinearLeakyRelu", "alpha:f"},
    {"com.microsoft.QLinearSoftmax", "axis:i opset:i"},
    {"com.microsoft.QMoE", "accuracy_level:i activation_alpha:f activation_beta:f "
        "activation_type:s block_size:i expert_weight_bits:i fc1_expert_weight_bits:i "
        "fc2_expert_weight_bits:i fc3_expert_weight_bits:i k:i normalize_routing_weights:i "
        "quant_type:s swiglu_fusion:i swiglu_limit:f swiglu_limit_after_activation:i "
        "use_sparse_mixer:i weights_prepacked:i"},
    {"com.microsoft.QuantizeLinear", "axis:i"},
    {"com.microsoft.QuickGelu", "alpha:f"},
    {"com.microsoft.RotaryEmbedding", "interleaved:i is_packed_batching:i num_heads:i "
        "rotary_embedding_dim:i scale:f"},
    {"com.microsoft.ScaledSiLU", "alpha:f"},
    {"com.microsoft.SkipLayerNormalization", "epsilon:f"},
    {"com.microsoft.SkipSimplifiedLayerNormalization", "epsilon:f"},
    {"com.microsoft.SparseAttention", "do_rotary:i kv_num_heads:i num_heads:i "
        "rotary_interleaved:i scale:f sparse_block_size:i"},
    {"com.microsoft.Tokenizer", "mark:i mincharnum:i pad_value:s separators:S tokenexp:s"},
    {"com.microsoft.TransposeMatMul", "alpha:f transA:i transB:i"},
    {"com.microsoft.Trilu", "upper:i"},
    {"com.microsoft.UnfoldTensor", "dim:i size:i step:i"},
  };
  // clang-format on
  return kRows;
}

}  // namespace graphkiln
