#include "lowbit/tools/python/convert.h"

#include "lowbit/ir/formats/npy.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/printable.h"

namespace lowbit::python {
namespace {

SharedBytes ShareBytes(const nb::bytes& bytes) {
  return {{bytes.c_str(), bytes.size()}, Share(bytes)};
}

PyObject* ExceptionFor(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
      return PyExc_ValueError;
    case absl::StatusCode::kNotFound:
      return PyExc_FileNotFoundError;
    case absl::StatusCode::kFailedPrecondition:
      return PyExc_OSError;
    case absl::StatusCode::kUnimplemented:
      return PyExc_NotImplementedError;
    default:
      return PyExc_RuntimeError;
  }
}

nb::dlpack::dtype DtypeOf(ElementType type) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Complex;
  if (type == ElementType::kBool) code = Code::Bool;
  if (IsFloat(type)) code = Code::Float;
  if (IsInteger(type)) code = IsSigned(type) ? Code::Int : Code::UInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(BitWidth(type)), 1};
}

absl::StatusOr<Tensor> ToTensor(const ArrayIn& array) {
  using enum ElementType;
  for (const ElementType type :
       {kBool, kU8, kI8, kU16, kI16, kU32, kI32, kU64, kI64, kF16, kF32, kF64}) {
    if (DtypeOf(type) != array.dtype()) continue;
    return Tensor::View(type, {array.shape_ptr(), array.ndim()},
                        {static_cast<const std::byte*>(array.data()), array.nbytes()},
                        std::make_shared<ArrayIn>(array));
  }
  return Invalid("its element type is not one of NumPy's booleans, integers or floats");
}

// Gives `tensor`, which is in memory, to Python.
template <typename Result>
Result Adopt(Tensor tensor) {
  auto* held = new Tensor(std::move(tensor));
  const nb::capsule owner(held, [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const std::vector<size_t> shape(held->extents().begin(), held->extents().end());
  return Result(held->mutable_data(), shape.size(), shape.data(), owner, nullptr,
                DtypeOf(held->element()));
}

}  // namespace

SharedObject Share(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

bool ReadTarget(nb::handle object, TargetName& target) noexcept try {
  target.text =
      nb::isinstance<nb::dict>(object)
          ? nb::cast<std::string>(nb::module_::import_("json").attr("dumps")(
                object, nb::arg("default") = nb::module_::import_("operator").attr("index")))
          : nb::cast<std::filesystem::path>(object).string();
  return true;
} catch (const std::exception&) {
  return false;
}

absl::StatusOr<SharedModel> Source::Load(const LoadOptions& options) const {
  if (const auto* loaded = std::get_if<SharedModel>(&value)) {
    if (options.keep_inputs.empty() && options.input_shapes.empty()) return *loaded;
    return Invalid("keep_inputs and input_shapes cannot change a loaded model");
  }
  const auto* path = std::get_if<std::string>(&value);
  LOWBIT_ASSIGN_OR_RETURN(Model model, path != nullptr
                                           ? lowbit::Load(*path, options)
                                           : DecodeOnnx(std::get<SharedBytes>(value), "", options));
  return SharedModel{std::make_shared<Model>(std::move(model))};
}

bool ReadSource(nb::handle object, Source& source) noexcept try {
  if (nb::isinstance<SharedModel>(object)) {
    source.value = nb::cast<SharedModel>(object);
  } else if (nb::isinstance<nb::bytes>(object)) {
    source.value = ShareBytes(nb::borrow<nb::bytes>(object));
  } else if (nb::hasattr(object, "SerializeToString")) {
    source.value = ShareBytes(nb::cast<nb::bytes>(object.attr("SerializeToString")()));
  } else {
    source.value = nb::cast<std::filesystem::path>(object).string();
  }
  return true;
} catch (const std::exception&) {
  return false;
}

void TranslateStatusErrors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const StatusError& error) {
      PyErr_Format(ExceptionFor(error.status.code()), "%s",
                   Printable(error.status.message()).c_str());
    }
  });
}

NamedTensors ToTensors(const ArraysIn& arrays) {
  NamedTensors tensors;
  for (const auto& [name, array] : arrays) {
    absl::StatusOr<Tensor> tensor = ToTensor(array);
    if (!tensor.ok())
      throw StatusError(Within(absl::StrCat("input '", name, "'"), tensor.status()));
    tensors[name] = *std::move(tensor);
  }
  return tensors;
}

ArrayView ViewArray(const Tensor& tensor) {
  Tensor widened = OrThrow(InNumpyType(tensor));
  return Adopt<ArrayView>(widened.source() ? OrThrow(widened.Materialize()) : std::move(widened));
}

Array CopyArray(const Tensor& tensor) {
  const Tensor widened = OrThrow(InNumpyType(tensor));
  Tensor copy = OrThrow(Tensor::Allocate(widened.element(), widened.extents()));
  widened.Read(0, widened.size(), copy.mutable_data());
  return Adopt<Array>(std::move(copy));
}

Tensor CopyTensor(nb::handle object, ElementType type) {
  const nb::object converted = nb::module_::import_("numpy").attr("asarray")(object);
  ArrayIn array;
  if (!nb::try_cast(converted, array)) throw StatusError(Invalid("expected an array of numbers"));
  const Tensor view = OrThrow(ToTensor(array));
  if (type == ElementType::kUnknown || type == view.element()) {
    Tensor copy = OrThrow(Tensor::Allocate(view.element(), view.extents()));
    view.Read(0, view.size(), copy.mutable_data());
    return copy;
  }
  const std::vector<double> values = view.ToReals();
  if (IsFloat(type)) return Tensor::FromReals(type, view.extents(), values);
  if (!IsInteger(type) && type != ElementType::kBool)
    throw StatusError(Invalid("an array cannot become ", ToString(type)));
  for (const double value : values) {
    if (RoundTo(type, value) != value)
      throw StatusError(Invalid(ToString(type), " cannot hold ", value));
  }
  return IsFloat(view.element()) ? Tensor::FromReals(type, view.extents(), values)
                                 : Tensor::FromIntegers(type, view.extents(), view.ToIntegers());
}

Extents ToExtents(const TensorType& type) {
  if (!type.shape.ranked()) return std::nullopt;
  Extents extents(std::in_place);
  for (const Dim& dim : type.shape.dims()) {
    auto& extent = extents->emplace_back();
    if (dim.known()) extent = dim.value();
    if (!dim.name().empty()) extent = std::string(dim.name());
  }
  return extents;
}

ElementType ToElementType(const std::string& name) {
  const std::optional<ElementType> type = ParseElementType(name);
  if (!type) throw StatusError(Invalid("'", name, "' is no element type, such as 'f32' or 'u8'"));
  return *type;
}

TensorType ToTensorType(const std::string& element, const Extents& extents) {
  TensorType type = {ToElementType(element)};
  if (!extents) return type;
  type.shape = Shape();
  for (const auto& extent : *extents) {
    const int64_t* number = extent ? std::get_if<int64_t>(&*extent) : nullptr;
    type.shape.push_back(number   ? Dim(*number)
                         : extent ? Dim::Named(std::get<std::string>(*extent))
                                  : Dim());
  }
  if (const absl::Status status = CheckShape(type.shape); !status.ok()) throw StatusError(status);
  return type;
}

}  // namespace lowbit::python
