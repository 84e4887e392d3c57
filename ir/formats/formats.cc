#include "lowbit/ir/formats/formats.h"

#include <filesystem>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/dot.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/formats/openvino/openvino.h"
#include "lowbit/ir/formats/reading.h"
#include "lowbit/ir/formats/text/text.h"

namespace lowbit {
namespace {

namespace fs = std::filesystem;

// In the order of the enum.
absl::Span<const FileFormat> OwnFormats() {
  using Path = const std::string&;
  static const FileFormat formats[] = {
      {".onnx", "an ONNX model", DecodeOnnx, EncodeOnnx},
      {".xml", "an OpenVINO IR",
       [](const SharedBytes& file, Path path, const LoadOptions& options) {
         return DecodeOpenVino(file.bytes, options.read_file(WeightsPathOf(path)), path, options);
       },
       EncodeOpenVino},
      {".lowbit", "a lowbit text file",
       [](const SharedBytes& file, Path path, const LoadOptions& options) {
         return DecodeText(file.bytes, path, options);
       },
       [](const Model& model, Path path, const SaveOptions&) { return EncodeText(model, path); }},
      {".dot", "a Graphviz drawing", nullptr,
       [](const Model& model, Path path, const SaveOptions&) {
         return EncodedModel{{{path, {PrintDot(model)}}}};
       }},
  };
  return formats;
}

const FileFormat& NameOf(Format format) { return OwnFormats()[static_cast<int>(format)]; }

// Null if the extension of `path` names none.
const FileFormat* FindFormat(const std::string& path, absl::Span<const FileFormat> formats) {
  const std::string extension = fs::path(path).extension().string();
  const auto* found = absl::c_find_if(formats, [&](const FileFormat& format) {
    return absl::EqualsIgnoreCase(extension, format.extension);
  });
  return found == formats.end() ? nullptr : found;
}

const FileFormat& EntryOf(Format format, const std::string& path, const FormatRegistry* formats) {
  return format == Format::kRegistered ? *FindFormat(path, formats->files) : NameOf(format);
}

struct Signature {
  size_t offset;
  absl::string_view bytes;
  absl::string_view description;
};

// Files that are often taken for a model.
constexpr Signature kForeignFiles[] = {
    {0, "PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint"},
    {0, "\x1f\x8b", "a gzip archive"},
    {0, "\x89HDF", "an HDF5 file, such as a Keras model"},
    {0, "\x93NUMPY", "a NumPy array"},
    {0, "\x80\x02", "a Python pickle"},
    {0, "\x80\x04", "a Python pickle"},
    {0, "GGUF", "a GGUF model"},
    {4, "TFL3", "a TensorFlow Lite model"},
    {4, "ORTM", "a model in ONNX Runtime's own .ort format"},
    {8, "{\"", "a safetensors file"},
    {0, "{", "a JSON file"},
    {0, "<!DOCTYPE html", "a web page"},
    {0, "<html", "a web page"},
};

std::optional<Format> GuessFormat(absl::string_view bytes) {
  // A ModelProto starts with its IR version, a small number in field 1.
  if (bytes.size() > 2 && bytes[0] == '\x08' && absl::ascii_iscntrl(bytes[1])) return Format::kOnnx;
  bytes = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  if (absl::StartsWith(bytes, "lowbit ")) return Format::kText;
  if (absl::StartsWith(bytes, "digraph")) return Format::kDot;
  if (absl::StartsWith(bytes, "<") && absl::StrContains(bytes.substr(0, 1024), "<net")) {
    return Format::kOpenVino;
  }
  return std::nullopt;
}

// Fails if the bytes are plainly something else than `format`.
absl::Status CheckLooksLike(Format format, absl::string_view bytes) {
  LOWBIT_RETURN_IF_ERROR(CheckHasContents(bytes));
  const absl::string_view wanted = NameOf(format).description;
  if (const std::optional<Format> guess = GuessFormat(bytes)) {
    if (*guess == format) return absl::OkStatus();
    return Invalid("this is ", NameOf(*guess).description, ", not ", wanted,
                   "; its name should end in ", NameOf(*guess).extension);
  }
  for (const Signature& foreign : kForeignFiles) {
    if (absl::StartsWithIgnoreCase(absl::ClippedSubstr(bytes, foreign.offset), foreign.bytes)) {
      return Invalid("this is ", foreign.description, ", not ", wanted);
    }
  }
  if (format == Format::kText && absl::StartsWith(bytes, "\xFF\xFE")) {
    return Invalid("this is UTF-16 text; save it as UTF-8");
  }
  return absl::OkStatus();
}

absl::Status CheckIsInput(const Graph& graph, const std::string& name) {
  std::vector<absl::string_view> inputs;
  for (const NodeId node : graph.parameters()) inputs.emplace_back(graph.name(graph.output(node)));
  if (absl::c_linear_search(inputs, name)) return absl::OkStatus();
  return Invalid("there is no input named '", name, "'; the inputs are ",
                 inputs.empty() ? "none" : absl::StrJoin(inputs, ", "));
}

// Says so if `path` is missing because a run was killed while it replaced a pair of files.
absl::Status ExplainAbsence(const std::string& path, absl::Status status) {
  const std::string old = absl::StrCat(RealPath(path), kOldFileSuffix);
  if (std::error_code ignored; !absl::IsNotFound(status) || !fs::exists(old, ignored))
    return status;
  return absl::NotFoundError(absl::StrCat(
      path, ": a run was killed while it replaced this model; to get the old one back, take ",
      kOldFileSuffix, " off the name of its weights file, if that has it, and then off ", old));
}

absl::StatusOr<Model> ReadAndDecode(const std::string& path, const LoadOptions& options) {
  const absl::StatusOr<SharedBytes> file = options.read_file(path);
  if (!file.ok()) return ExplainAbsence(path, file.status());
  LOWBIT_ASSIGN_OR_RETURN(const Format format, FormatOf(path, options.formats));
  const FileFormat& entry = EntryOf(format, path, options.formats);
  if (!entry.decode)
    return Unsupported(path, ": lowbit can write ", entry.description, ", but not read one");
  absl::StatusOr<Model> model = entry.decode(*file, path, options);
  // Only now, so that a guess can never refuse a good file.
  if (!model.ok() && format != Format::kRegistered) {
    LOWBIT_RETURN_IF_ERROR(Within(path, CheckLooksLike(format, file->bytes)));
  }
  return model;
}

// Where a model is saved. A link to a model is followed, so that the weights there change with the
// graph. A link into a store of blobs is not: no reader opens those by their own names.
std::string DestinationOf(const std::string& path, Format format) {
  if (std::error_code ignored; !fs::is_symlink(path, ignored)) return path;
  const std::string target = RealPath(path);
  const absl::StatusOr<Format> there = FormatOf(target);
  return there.ok() && *there == format ? target : path;
}

// Whether saving at `destination` replaces the model that was read, and all of it.
bool IsInPlace(const Model& model, const std::string& destination, Format format) {
  if (model.sources.empty()) return false;
  const std::string& own = model.sources.front();
  if (FormatOf(own).value_or(Format::kRegistered) != format || !IsSameFile(own, destination))
    return false;
  if (format != Format::kOpenVino) return true;
  std::error_code ignored;
  const std::string weights = WeightsPathOf(own);
  return !fs::exists(weights, ignored) || IsSameFile(weights, WeightsPathOf(destination));
}

// Where a reader that opens `path` looks for the file `weights`.
std::string WeightsSeenFrom(const std::string& path, Format format, const std::string& weights) {
  if (format == Format::kOpenVino) return WeightsPathOf(path);
  return fs::path(path).replace_filename(fs::path(weights).filename());
}

absl::Status CheckLinkFindsWeights(const std::string& path, Format format,
                                   const std::string& weights) {
  const std::string seen = WeightsSeenFrom(path, format, weights);
  std::error_code ignored;
  if (seen == weights || !fs::exists(fs::symlink_status(seen, ignored)) ||
      IsSameFile(seen, weights)) {
    return absl::OkStatus();
  }
  return Invalid(path, " is a symbolic link, so its weights go to ", weights, "; but readers of ",
                 "the link would take them from ", seen,
                 ". Move that away, or choose another name");
}

// Lets the model be opened through the link `path` too. Returns what the user should know.
std::optional<std::string> LinkWeights(const std::string& path, Format format,
                                       const std::string& weights) {
  const fs::path seen = WeightsSeenFrom(path, format, weights);
  std::error_code error;
  if (fs::exists(seen, error)) return std::nullopt;
  const fs::path folder = fs::path(RealPath(seen)).parent_path();
  fs::create_symlink(fs::path(weights).lexically_relative(folder), seen, error);
  return absl::StrCat(error ? "cannot link " : "linked ", seen.string(), " to ", weights);
}

}  // namespace

absl::StatusOr<Format> FormatOf(const std::string& path, const FormatRegistry* formats) {
  if (formats != nullptr && FindFormat(path, formats->files) != nullptr) return Format::kRegistered;
  if (const FileFormat* own = FindFormat(path, OwnFormats()))
    return static_cast<Format>(own - OwnFormats().data());
  return Invalid(path,
                 ": the extension names no format; expected .onnx, .xml (OpenVINO IR), .lowbit "
                 "(text) or .dot");
}

absl::StatusOr<Model> Load(const std::string& path, const LoadOptions& options) {
  std::map<std::string, FileVersion> versions;
  std::vector<std::string> sources;
  LoadOptions recording = options;
  recording.read_file = [&](const std::string& name) {
    const FileVersion version = FileVersion::Of(name);
    absl::StatusOr<SharedBytes> file = options.read_file(name);
    if (file.ok() && versions.emplace(name, version).second) {
      std::error_code ignored;
      sources.push_back(fs::absolute(name, ignored));
      if (options.bytes_read != nullptr) *options.bytes_read += std::ssize(file->bytes);
    }
    return file;
  };
  absl::StatusOr<Model> model = ReadAndDecode(path, recording);
  // A writer may have come between the graph and its weights.
  for (const auto& [name, version] : versions) {
    if (FileVersion::Of(name) != version) return ChangedWhileRead(name);
  }
  if (!model.ok()) return model;
  model->sources = std::move(sources);
  for (const auto& [name, extents] : options.input_shapes) {
    LOWBIT_RETURN_IF_ERROR(Within(path, CheckIsInput(model->graph, name)));
  }
  for (const std::string& name : options.keep_inputs) {
    LOWBIT_RETURN_IF_ERROR(Within(path, CheckIsInput(model->graph, name)));
  }
  return model;
}

absl::Status CheckCanSave(const Model& model, const std::string& path,
                          std::vector<std::string> other_inputs, const FormatRegistry* formats) {
  LOWBIT_ASSIGN_OR_RETURN(const Format format, FormatOf(path, formats));
  const std::string destination = DestinationOf(path, format);
  std::vector<std::string> spared = std::move(other_inputs);
  if (!IsInPlace(model, destination, format)) {
    spared.insert(spared.end(), model.sources.begin(), model.sources.end());
  }
  LOWBIT_RETURN_IF_ERROR(CheckSpares(path, spared));
  // ONNX weights take a name that is free.
  if (format != Format::kOpenVino) return absl::OkStatus();
  const std::string weights = WeightsPathOf(destination);
  LOWBIT_RETURN_IF_ERROR(Within(path, CheckSpares(weights, spared)));
  return CheckLinkFindsWeights(path, format, weights);
}

absl::StatusOr<SaveSummary> Save(const Model& model, const std::string& path,
                                 const SaveOptions& options) {
  LOWBIT_RETURN_IF_ERROR(CheckCanSave(model, path, {}, options.formats));
  LOWBIT_ASSIGN_OR_RETURN(const Format format, FormatOf(path, options.formats));
  const FileFormat& entry = EntryOf(format, path, options.formats);
  if (!entry.encode)
    return Unsupported(path, ": lowbit can read ", entry.description, ", but not write one");
  LOWBIT_ASSIGN_OR_RETURN(EncodedModel encoded,
                          entry.encode(model, DestinationOf(path, format), options));
  if (encoded.files.empty()) return absl::InternalError(path + ": its format made no file");
  const bool is_pair = encoded.files.size() > 1;
  const std::string& weights = encoded.files.front().path;
  if (is_pair) LOWBIT_RETURN_IF_ERROR(CheckLinkFindsWeights(path, format, weights));
  const std::string origin = model.sources.empty() ? "" : model.sources.front();
  LOWBIT_RETURN_IF_ERROR(WriteFiles(encoded.files, {options.threads, options.progress, origin}));
  SaveSummary summary = {.notes = std::move(encoded.notes)};
  if (auto note = is_pair ? LinkWeights(path, format, weights) : std::nullopt) {
    summary.notes.push_back(*std::move(note));
  }
  for (const FileContents& file : encoded.files) summary.bytes += file.byte_size();
  return summary;
}

}  // namespace lowbit
