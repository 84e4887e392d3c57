#include "lowbit/ir/formats/onnx/tensor_reader.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "lowbit/ir/formats/reading.h"

namespace lowbit::onnx {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Tensor> ViewBytes(ElementType type, IntSpan extents, SharedBytes data) {
  const auto* first = reinterpret_cast<const std::byte*>(data.bytes.data());
  return Tensor::View(type, extents, {first, data.bytes.size()}, std::move(data.owner));
}

template <typename Number>
void AppendLowBytes(Number number, size_t count, std::string& out) {
  out.append(reinterpret_cast<const char*>(&number), std::min(count, sizeof(number)));
}

// The elements of the typed fields. An integer there holds one element, or one packed byte.
std::string TypedElements(Bytes message, ElementType type) {
  const size_t width = std::max(BitWidth(type) / 8, 1);
  std::string bytes;
  const auto append = [&](auto number) { AppendLowBytes(number, width, bytes); };
  const bool floats = type == ElementType::kF32 || type == ElementType::kComplex64;
  const bool doubles = type == ElementType::kF64 || type == ElementType::kComplex128;
  for (FieldReader in(message); in.Next();) {
    if (floats) {
      in.ForEach<float>(TensorField::kFloats, append);
    } else if (doubles) {
      in.ForEach<double>(TensorField::kDoubles, append);
    } else {
      for (const uint32_t field :
           {TensorField::kInt32s, TensorField::kInt64s, TensorField::kUint64s}) {
        in.ForEach<int64_t>(field, append);
      }
    }
  }
  return bytes;
}

// The typed field gives each 6-bit float a byte of its own.
absl::StatusOr<Tensor> PackSixBits(ElementType type, IntSpan extents, std::string codes) {
  LOWBIT_ASSIGN_OR_RETURN(const Tensor bytes,
                          ViewBytes(ElementType::kU8, extents, Share(std::move(codes))));
  LOWBIT_ASSIGN_OR_RETURN(Tensor packed, Tensor::Allocate(type, extents));
  for (int64_t i = 0; i < packed.size(); ++i) {
    StoreReal(type, packed.mutable_data(), i, LoadReal(type, bytes.data() + i, 0));
  }
  return packed;
}

bool IsInside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

// In a model hub's cache, the model and its data are links into one folder of blobs. So the
// model's folder is both the one that holds its name and the one that holds its bytes.
absl::StatusOr<std::string> ResolveLocation(const std::string& model, absl::string_view location) {
  const fs::path relative = fs::path(std::string(location)).lexically_normal();
  const auto outside = [&] {
    return Invalid("its external data '", location, "' lies outside the model's folder");
  };
  if (location.empty() || absl::StrContains(location, '\0')) {
    return Invalid("its external data has no valid location");
  }
  if (relative.has_root_path() || *relative.begin() == "..") return outside();
  std::error_code error;
  const fs::path named = fs::weakly_canonical(fs::absolute(model, error).parent_path(), error);
  const fs::path stored = fs::weakly_canonical(fs::absolute(model, error), error).parent_path();
  for (const fs::path& folder : {named, stored}) {
    const fs::path data = fs::canonical(folder / relative, error);
    if (error) continue;
    if (!IsInside(data, named) && !IsInside(data, stored)) return outside();
    return data.string();
  }
  return absl::NotFoundError(
      absl::StrCat("its external data file ", (named / relative).string(), " is missing"));
}

}  // namespace

struct TensorReader::Header {
  absl::string_view name;
  int64_t data_type = 0;
  int64_t is_external = 0;
  Ints extents;
  Bytes raw;
  absl::InlinedVector<Bytes, 3> external;
};

absl::StatusOr<NamedTensor> TensorReader::Read(Bytes message) {
  using F = TensorField;
  Header header;
  for (FieldReader in(message); in.Next();) {
    in.Read(F::kName, header.name);
    in.Read(F::kType, header.data_type);
    in.Read(F::kRaw, header.raw);
    in.Read(F::kLocation, header.is_external);
    in.Append(F::kExternal, header.external);
    in.AppendIntegers(F::kDims, header.extents);
  }
  absl::StatusOr<Tensor> tensor = View(header, message);
  if (!tensor.ok()) return Within(absl::StrCat("tensor '", header.name, "'"), tensor.status());
  return NamedTensor{header.name, *std::move(tensor)};
}

absl::StatusOr<Tensor> TensorReader::View(const Header& header, Bytes message) {
  const ElementType type = ElementOf(header.data_type);
  if (type == ElementType::kUnknown) return Invalid("unknown element type ", header.data_type);
  if (type == ElementType::kString) {
    std::vector<std::string> strings;
    for (FieldReader in(message); in.Next();) {
      if (Bytes text; in.Read(TensorField::kStrings, text)) strings.emplace_back(text);
    }
    return StringTensor(header.extents, strings);
  }
  if (header.is_external != 0) {
    LOWBIT_ASSIGN_OR_RETURN(SharedBytes data, ExternalBytes(header));
    return ViewBytes(type, header.extents, std::move(data));
  }
  if (!header.raw.empty()) return ViewBytes(type, header.extents, {header.raw, owner_});
  if (type == ElementType::kF32) {
    // Packed floats are laid out as raw data is.
    absl::StatusOr<Tensor> packed =
        ViewBytes(type, header.extents, {FindField(message, TensorField::kFloats), owner_});
    if (packed.ok() && packed->size() > 0) return packed;
  }
  if (BitWidth(type) == 6) return PackSixBits(type, header.extents, TypedElements(message, type));
  return ViewBytes(type, header.extents, Share(TypedElements(message, type)));
}

absl::StatusOr<SharedBytes> TensorReader::ExternalBytes(const Header& header) {
  if (path_.empty()) return Invalid("it has external data, but the model is not in a file");
  LOWBIT_RETURN_IF_ERROR(CheckExtents(header.extents));
  absl::string_view location;
  uint64_t offset = 0;
  uint64_t length = ByteSize(ElementOf(header.data_type), ElementCount(header.extents));
  for (const Bytes entry : header.external) {
    const auto [key, value] = ParsePair(entry);
    if (key == "location") location = value;
    if (key != "offset" && key != "length") continue;
    if (!absl::SimpleAtoi(value, key == "offset" ? &offset : &length)) {
      return Invalid("the ", key, " of its external data is '", value, "', not a number of bytes");
    }
  }
  auto file = external_files_.find(location);
  if (file == external_files_.end()) {
    LOWBIT_ASSIGN_OR_RETURN(const std::string path, ResolveLocation(path_, location));
    LOWBIT_ASSIGN_OR_RETURN(SharedBytes data, (*read_file_)(path));
    if (length > 0) LOWBIT_RETURN_IF_ERROR(Within(location, CheckHasContents(data.bytes)));
    file = external_files_.emplace(location, std::move(data)).first;
  }
  const Bytes bytes = file->second.bytes;
  if (offset > bytes.size() || length > bytes.size() - offset) {
    return Invalid("it claims ", length, " bytes at offset ", offset, " of '", location,
                   "', which holds only ", bytes.size());
  }
  return SharedBytes{bytes.substr(offset, length), file->second.owner};
}

absl::StatusOr<NamedTensor> TensorReader::ReadSparse(Bytes message) {
  Ints extents;
  for (FieldReader in(message); in.Next();) in.AppendIntegers(SparseTensorField::kDims, extents);
  LOWBIT_ASSIGN_OR_RETURN(const NamedTensor values,
                          Read(FindField(message, SparseTensorField::kValues)));
  absl::StatusOr<Tensor> dense =
      Densify(values.tensor, FindField(message, SparseTensorField::kIndices), extents);
  if (!dense.ok()) return Within(absl::StrCat("sparse tensor '", values.name, "'"), dense.status());
  return NamedTensor{values.name, *std::move(dense)};
}

absl::StatusOr<Tensor> TensorReader::Densify(const Tensor& values, Bytes indices_message,
                                             IntSpan extents) {
  LOWBIT_RETURN_IF_ERROR(CheckExtents(extents));
  const int64_t width = BitWidth(values.element()) / 8;
  if (width == 0) return Unsupported("its elements are ", ToString(values.element()));
  sparse_bytes_ += ElementCount(extents) * width;
  if (sparse_bytes_ > kMaxSparseBytes) {
    return Unsupported("sparse tensors may take ", kMaxSparseBytes >> 20, " MiB when dense");
  }
  LOWBIT_ASSIGN_OR_RETURN(Tensor dense, Tensor::Allocate(values.element(), extents));
  std::fill_n(dense.mutable_data(), dense.byte_size(), std::byte{0});
  if (values.size() == 0) return dense;

  // An index is a flat position, or a row of coordinates.
  LOWBIT_ASSIGN_OR_RETURN(const NamedTensor named, Read(indices_message));
  const Tensor& indices = named.tensor;
  const Ints bounds = indices.rank() == 1 ? Ints{dense.size()} : dense.extents();
  if (!IsInteger(indices.element()) || indices.size() != values.size() * std::ssize(bounds)) {
    return Invalid("its indices ", ToString(indices.type()), " do not fit its values");
  }
  for (int64_t i = 0, next = 0; i < values.size(); ++i) {
    int64_t position = 0;
    for (const int64_t bound : bounds) {
      const int64_t index = indices.Integer(next++);
      if (index < 0 || index >= bound) return Invalid("index ", index, " is out of range");
      position = position * bound + index;
    }
    values.Read(i, 1, dense.mutable_data() + position * width);
  }
  return dense;
}

absl::StatusOr<Tensor> StringTensor(IntSpan extents, absl::Span<const std::string> strings) {
  std::string bytes;
  for (const std::string& text : strings) {
    AppendLowBytes(text.size(), sizeof(uint32_t), bytes);
    bytes += text;
  }
  return ViewBytes(ElementType::kString, extents, Share(std::move(bytes)));
}

}  // namespace lowbit::onnx
