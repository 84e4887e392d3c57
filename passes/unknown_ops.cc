#include "lowbit/passes/unknown_ops.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/ops/opaque.h"

namespace lowbit {
namespace {

// The ops that hold no product. Those that lowbit knows are here too, for the forms that it lacks.
constexpr absl::string_view kStandard =
    "Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization "
    "Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast "
    "CastLike Ceil Celu CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence Constant "
    "ConstantOfShape Cos Cosh CumProd CumSum DepthToSpace DequantizeLinear Div Dropout "
    "DynamicQuantizeLinear Elu Equal Erf Exp Expand Expm1 EyeLike Flatten Floor Gather "
    "GatherElements GatherND Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool Greater "
    "GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid "
    "HardSwish Hardmax Identity If ImageDecoder InstanceNormalization IsInf IsNaN LRN "
    "LayerNormalization LeakyRelu Less LessOrEqual Log Log1p LogCumSumExp LogSoftmax Loop "
    "LpNormalization LpPool Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization "
    "MelWeightMatrix Min Mish Mod Mul Multinomial Neg NegativeLogLikelihoodLoss "
    "NonMaxSuppression NonZero Not OneHot Optional OptionalGetElement OptionalHasElement Or "
    "PRelu Pad Pow QuantizeLinear RMSNormalization RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare RegexFullMatch Relu "
    "Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round Scan Scatter ScatterElements "
    "ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert "
    "SequenceLength SequenceMap Shape Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Sinh "
    "Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split "
    "SplitToSequence Sqrt Squeeze StringConcat StringNormalizer StringSplit Sub Sum Swish Tan "
    "Tanh TensorScatter TfIdfVectorizer ThresholdedRelu Tile TopK Transpose Trilu Unique "
    "Unsqueeze Upsample Where Xor ";
constexpr absl::string_view kMicrosoft =
    "BiasAdd BiasGelu BiasSoftmax BiasSplitGelu DequantizeLinear EmbedLayerNormalization "
    "FastGelu GatherBlockQuantized Gelu GroupNorm NhwcMaxPool QLinearAdd "
    "QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul "
    "QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu "
    "RotaryEmbedding SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization ";
constexpr absl::string_view kMachineLearning =
    "ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer "
    "Imputer LabelEncoder Normalizer OneHotEncoder Scaler ZipMap ";
// Besides those that have the name of a standard op.
constexpr absl::string_view kOpenVino =
    "AdaptiveAvgPool AdaptiveMaxPool AvgPool BatchToSpace Broadcast Bucketize CTCGreedyDecoder "
    "CTCGreedyDecoderSeqLen Clamp Const Convert ConvertLike DeformablePSROIPooling "
    "DetectionOutput Divide ExtractImagePatches Eye GatherTree GenerateProposals I420toBGR "
    "I420toRGB Interpolate IsFinite MVN MatrixNms Maximum Minimum MulticlassNms Multiply "
    "NMSRotated NV12toBGR NV12toRGB NormalizeL2 PSROIPooling Power PriorBox PriorBoxClustered "
    "Proposal ROIAlign ROIPooling ReduceLogicalAnd ReduceLogicalOr RegionYolo ReorgYolo Reverse "
    "Roll ScatterElementsUpdate ScatterNDUpdate ScatterUpdate SearchSorted Select "
    "ShuffleChannels SoftMax SpaceToBatch StridedSlice Subtract TensorIterator VariadicSplit ";

bool HoldsNoProduct(const Opaque& op) {
  const auto in = [&](absl::string_view names) {
    const auto words = absl::StrSplit(names, ' ', absl::SkipEmpty());
    return absl::c_linear_search(words, op.type);
  };
  if (op.domain == kOpenVinoDomain) return in(kOpenVino) || in(kStandard);
  if (op.domain == "com.microsoft") return in(kMicrosoft);
  if (op.domain == "ai.onnx.ml") return in(kMachineLearning);
  return op.domain.empty() && in(kStandard);
}

}  // namespace

bool MayBeReal(ElementType type) {
  return !IsInteger(type) && type != ElementType::kBool && type != ElementType::kString;
}

bool MayHoldFloatLayer(const Graph& graph, NodeId node) {
  const auto real = [&](ValueId value) {
    return value != kNoValue && MayBeReal(graph.element(value));
  };
  return (absl::c_any_of(graph.inputs(node), real) || absl::c_any_of(graph.outputs(node), real)) &&
         !HoldsNoProduct(*graph.Match<Opaque>(node));
}

}  // namespace lowbit
