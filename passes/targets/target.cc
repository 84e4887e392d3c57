#include "lowbit/passes/targets/target.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "lowbit/passes/targets/builtin.h"

namespace lowbit {
namespace {

using Json = nlohmann::json;

constexpr int kProfileVersion = 1;

// A JSON value with the key that leads to it, such as "ops[0].ports[1].types".
struct Entry {
  const Json& json;
  std::string key;

  Entry Member(const std::string& name) const {
    return {json[name], key.empty() ? name : absl::StrCat(key, ".", name)};
  }

  absl::Status Expected(absl::string_view what) const {
    const std::string found = json.is_primitive() ? json.dump()
                              : json.is_array()   ? "a list"
                                                  : "an object";
    return Invalid(key.empty() ? "the profile" : key, ": found ", found, "; expected ", what);
  }
};

absl::Status CheckKeys(const Entry& entry, std::initializer_list<absl::string_view> known,
                       std::initializer_list<const char*> required) {
  if (!entry.json.is_object()) return entry.Expected("an object");
  for (const auto& member : entry.json.items()) {
    if (std::ranges::find(known, member.key()) == known.end()) {
      return Invalid(entry.Member(member.key()).key, ": unknown key; expected one of ",
                     absl::StrJoin(known, ", "));
    }
  }
  for (const char* name : required) {
    if (!entry.json.contains(name)) {
      return Invalid(entry.key, entry.key.empty() ? "" : ".", name, ": this key is missing");
    }
  }
  return absl::OkStatus();
}

absl::Status Read(const Entry& entry, bool& out) {
  if (!entry.json.is_boolean()) return entry.Expected("true or false");
  out = entry.json.get<bool>();
  return absl::OkStatus();
}

absl::Status Read(const Entry& entry, std::string& out) {
  if (!entry.json.is_string()) return entry.Expected("a string");
  out = entry.json.get<std::string>();
  return absl::OkStatus();
}

// The text of a keyword, in any letter case. Empty if `entry` is no string.
std::string Keyword(const Entry& entry) {
  return entry.json.is_string() ? absl::AsciiStrToLower(entry.json.get<std::string>()) : "";
}

template <typename T>
absl::Status ReadChoice(const Entry& entry, T& out,
                        std::initializer_list<std::pair<absl::string_view, T>> choices) {
  const std::string word = Keyword(entry);
  std::vector<absl::string_view> names;
  for (const auto& [name, value] : choices) {
    if (name == word) {
      out = value;
      return absl::OkStatus();
    }
    names.push_back(name);
  }
  return entry.Expected(absl::StrCat("one of ", absl::StrJoin(names, ", ")));
}

absl::Status Read(const Entry& entry, Granularity& out) {
  return ReadChoice(entry, out,
                    {{"per-tensor", Granularity::kPerTensor},
                     {"per-axis", Granularity::kPerAxis},
                     {"per-block", Granularity::kPerBlock}});
}

absl::Status Read(const Entry& entry, ZeroPoints& out) {
  return ReadChoice(
      entry, out,
      {{"none", ZeroPoints::kNone}, {"integer", ZeroPoints::kInteger}, {"any", ZeroPoints::kAny}});
}

absl::Status Read(const Entry& entry, Spelling& out) {
  return ReadChoice(entry, out,
                    {{"dequantize", Spelling::kDequantize},
                     {"convert-subtract-multiply", Spelling::kConvertSubtractMultiply},
                     {"scale-shift", Spelling::kScaleShift}});
}

absl::Status Read(const Entry& entry, ElementType& out) {
  return ReadChoice(
      entry, out,
      {{"i32", ElementType::kI32}, {"i64", ElementType::kI64}, {"f32", ElementType::kF32}});
}

absl::Status Read(const Entry& entry, Rescale::Rounding& out) {
  return ReadChoice(entry, out,
                    {{"half-even", Rescale::Rounding::kHalfEven},
                     {"half-up", Rescale::Rounding::kHalfUp},
                     {"double", Rescale::Rounding::kDouble}});
}

absl::Status Read(const Entry& entry, std::optional<Accumulator::Overflow>& out) {
  using enum Accumulator::Overflow;
  return ReadChoice(entry, out.emplace(), {{"wrap", kWrap}, {"saturate", kSaturate}});
}

absl::Status Read(const Entry& entry, Dialect& out) {
  return ReadChoice(entry, out, {{"onnx", Dialect::kOnnx}, {"finn", Dialect::kFinn}});
}

// Leaves `out` as it is if `profile` lacks the key.
template <typename T>
absl::Status ReadBits(const Entry& profile, const char* name, int least, int most, T& out) {
  if (!profile.json.contains(name)) return absl::OkStatus();
  const Entry entry = profile.Member(name);
  if (!entry.json.is_number_integer() || entry.json < least || entry.json > most) {
    return entry.Expected(absl::StrCat("a whole number from ", least, " to ", most));
  }
  out = entry.json.get<int>();
  return absl::OkStatus();
}

absl::Status Read(const Entry& entry, CodeType& out) {
  const std::string word = Keyword(entry);
  out.is_signed = word.starts_with('i');
  const bool parsed = !word.empty() && absl::SimpleAtoi(word.substr(1), &out.bits);
  if (parsed && ToString(out) == word && ((out.bits >= 1 && out.bits <= 16) || word == "i32")) {
    return absl::OkStatus();
  }
  return entry.Expected("u1 to u16, i1 to i16, or i32; in a port, also a minifloat such as f8e4m3");
}

struct PortType {
  std::optional<ElementType> minifloat;
  CodeType codes;
};

absl::Status Read(const Entry& entry, PortType& out) {
  const std::optional<ElementType> type = ParseElementType(Keyword(entry));
  if (!type || !IsTinyFloat(*type)) return Read(entry, out.codes);
  out.minifloat = type;
  return absl::OkStatus();
}

// Ops that share their ports.
struct OpGroup {
  std::vector<std::string> names;
  std::vector<PortProfile> ports;
};

absl::Status Read(const Entry& entry, PortProfile& out);
absl::Status Read(const Entry& entry, OpGroup& out);

template <typename T>
absl::Status Read(const Entry& entry, std::vector<T>& out) {
  if (!entry.json.is_array()) return entry.Expected("a list");
  out.assign(entry.json.size(), T());
  for (size_t i = 0; i < out.size(); ++i) {
    LOWBIT_RETURN_IF_ERROR(Read({entry.json[i], absl::StrCat(entry.key, "[", i, "]")}, out[i]));
  }
  return absl::OkStatus();
}

// Leaves `out` as it is if `object` lacks the key.
template <typename T>
absl::Status ReadMember(const Entry& object, const std::string& name, T& out) {
  return object.json.contains(name) ? Read(object.Member(name), out) : absl::OkStatus();
}

absl::Status Read(const Entry& entry, PortProfile& out) {
  LOWBIT_RETURN_IF_ERROR(CheckKeys(
      entry, {"types", "granularity", "zero_points", "zero_point_granularity"}, {"types"}));
  std::vector<PortType> types;
  LOWBIT_RETURN_IF_ERROR(ReadMember(entry, "types", types));
  for (const PortType& type : types) {
    if (type.minifloat) {
      out.minifloats.push_back(*type.minifloat);
    } else {
      out.types.push_back(type.codes);
    }
  }
  LOWBIT_RETURN_IF_ERROR(ReadMember(entry, "granularity", out.granularity));
  LOWBIT_RETURN_IF_ERROR(ReadMember(entry, "zero_points", out.zero_points));
  return ReadMember(entry, "zero_point_granularity", out.zero_point_granularity);
}

absl::Status Read(const Entry& entry, OpGroup& out) {
  LOWBIT_RETURN_IF_ERROR(CheckKeys(entry, {"names", "ports"}, {"names", "ports"}));
  LOWBIT_RETURN_IF_ERROR(ReadMember(entry, "names", out.names));
  LOWBIT_RETURN_IF_ERROR(ReadMember(entry, "ports", out.ports));
  if (out.ports.empty()) return Invalid(entry.key, ".ports: expected at least one port");
  return absl::OkStatus();
}

absl::Status ReadOps(const Entry& profile, Target& target) {
  std::vector<OpGroup> groups;
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "ops", groups));
  std::set<std::string> seen;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (std::string& name : groups[i].names) {
      absl::AsciiStrToLower(&name);
      if (!seen.insert(name).second) {
        return Invalid("ops[", i, "].names: \"", name, "\" is listed twice");
      }
      target.ops[name] = groups[i].ports;
    }
  }
  return absl::OkStatus();
}

// Adds to the lists of the base profile, and overrules it where they disagree.
absl::Status ReadRewrites(const Entry& profile, Target& target) {
  std::vector<std::string> allow;
  std::vector<std::string> skip;
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "allow", allow));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "skip", skip));
  for (const std::string& name : allow) {
    if (std::ranges::find(skip, name) != skip.end()) {
      return Invalid("skip: \"", name, "\" is in allow too");
    }
    std::erase(target.skip, name);
    target.allow.push_back(name);
  }
  for (const std::string& name : skip) {
    std::erase(target.allow, name);
    target.skip.push_back(name);
  }
  return absl::OkStatus();
}

absl::Status ReadAccumulator(const Entry& profile, Target& target) {
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "accumulator", target.accumulator));
  LOWBIT_RETURN_IF_ERROR(ReadBits(profile, "accumulator_bits", Accumulator::kMinBits,
                                  Accumulator::kMaxBits, target.accumulator_bits));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "overflow", target.overflow));
  if (target.overflow) target.allow.emplace_back(kNarrowRewrite);
  if (!target.accumulator_bits) {
    return target.overflow ? Invalid("overflow: this key needs accumulator_bits")
                           : absl::OkStatus();
  }
  if (!target.update_precisions)
    return Invalid("accumulator_bits: this key needs update_precisions");
  if (IsInteger(target.accumulator) && *target.accumulator_bits <= BitWidth(target.accumulator)) {
    return absl::OkStatus();
  }
  if (profile.json.contains("accumulator") || !IsInteger(target.accumulator)) {
    return Invalid("accumulator_bits: an accumulator of ", ToString(target.accumulator),
                   " is no integer of ", *target.accumulator_bits, " bits");
  }
  target.accumulator = ElementType::kI64;
  return absl::OkStatus();
}

absl::StatusOr<Target> ReadBase(const Entry& profile) {
  if (!profile.json.contains("base")) return Target();
  std::string name;
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "base", name));
  absl::StatusOr<Target> base = BuiltinTarget(name);
  if (!base.ok()) return Within("base", base.status());
  return base;
}

absl::StatusOr<Target> ReadProfile(const Entry& profile) {
  // A later version may have other keys, so its number is the more useful complaint.
  if (profile.json.contains("version") && profile.json["version"] != kProfileVersion) {
    return profile.Member("version").Expected(absl::StrCat(kProfileVersion));
  }
  LOWBIT_RETURN_IF_ERROR(
      CheckKeys(profile,
                {"version", "name", "base", "update_precisions", "dequantize", "activation_types",
                 "accumulator", "accumulator_bits", "overflow", "dialect", "saturates_pairs",
                 "depthwise_saturates", "assumes_vnni", "runtime_operators", "multiplier_bits",
                 "rounding", "ops", "allow", "skip"},
                {"version", "name"}));
  LOWBIT_ASSIGN_OR_RETURN(Target target, ReadBase(profile));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "name", target.name));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "update_precisions", target.update_precisions));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "dequantize", target.dequantize));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "activation_types", target.activation_types));
  LOWBIT_RETURN_IF_ERROR(ReadAccumulator(profile, target));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "dialect", target.dialect));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "saturates_pairs", target.saturates_pairs));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "depthwise_saturates", target.depthwise_saturates));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "assumes_vnni", target.assumes_vnni));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "runtime_operators", target.runtime_operators));
  LOWBIT_RETURN_IF_ERROR(ReadBits(profile, "multiplier_bits", Rescale::kMinMultiplierBits,
                                  Rescale::kMaxMultiplierBits, target.multiplier_bits));
  LOWBIT_RETURN_IF_ERROR(ReadMember(profile, "rounding", target.rounding));
  LOWBIT_RETURN_IF_ERROR(ReadOps(profile, target));
  LOWBIT_RETURN_IF_ERROR(ReadRewrites(profile, target));
  return target;
}

// Fails on a repeated key too, of which the parser would silently keep the last.
absl::StatusOr<Json> ParseJson(absl::string_view text) {
  absl::Status status;
  std::vector<std::set<std::string>> open_objects;
  const auto watch_keys = [&](int /*depth*/, Json::parse_event_t event, const Json& value) {
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key &&
        !open_objects.back().insert(value.get<std::string>()).second) {
      status.Update(Invalid(value.get<std::string>(), ": this key is given twice"));
    }
    return true;
  };
  try {
    Json json = Json::parse(text.begin(), text.end(), watch_keys, /*allow_exceptions=*/true,
                            /*ignore_comments=*/true);
    LOWBIT_RETURN_IF_ERROR(status);
    return json;
  } catch (const Json::exception& error) {
    const absl::string_view message = error.what();  // "[json.exception.ID] cause"
    return Invalid("not valid JSON:", message.substr(message.find(']') + 1));
  }
}

}  // namespace

CodeType CodeType::Holding(const Interval& codes) {
  CodeType type = {codes.low < 0 ? 2 : 1, codes.low < 0};
  while (type.bits < 64 && !type.range().Contains(codes)) ++type.bits;
  return type;
}

Interval CodeType::range() const {
  if (is_bipolar()) return {-1, 1};
  const double count = std::ldexp(1.0, bits);
  return is_signed ? Interval{-count / 2, count / 2 - 1} : Interval{0, count - 1};
}

ElementType CodeType::storage() const {
  int width = 2;
  while (width < bits) width *= 2;
  return IntegerType(width, is_signed).value_or(ElementType::kUnknown);
}

std::string ToString(const CodeType& type) {
  return absl::StrCat(type.is_signed ? "i" : "u", type.bits);
}

bool PortProfile::Accepts(ElementType type) const {
  return std::ranges::any_of(types, [&](const CodeType& code) { return code.storage() == type; });
}

Interval Target::AccumulatorRange() const {
  return accumulator_bits ? Accumulator{*accumulator_bits}.range() : RangeOf(accumulator);
}

const PortProfile& Target::port(absl::string_view op, int index) const {
  static const PortProfile real_port;
  auto found = ops.find(op);
  if (found == ops.end()) found = ops.find("*");
  if (found == ops.end() || found->second.empty()) return real_port;
  return found->second[std::min<size_t>(index, found->second.size() - 1)];
}

std::vector<std::string> BuiltinTargetNames() {
  std::vector<std::string> names;
  for (const BuiltinProfile& profile : BuiltinProfiles()) names.emplace_back(profile.name);
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<Target> BuiltinTarget(absl::string_view name) {
  const std::string wanted = absl::AsciiStrToLower(name);
  for (const BuiltinProfile& profile : BuiltinProfiles()) {
    if (profile.name == wanted) return ParseTarget(profile.json);
  }
  return Invalid("unknown target \"", name, "\"; the built-in ones are ",
                 absl::StrJoin(BuiltinTargetNames(), ", "));
}

absl::StatusOr<Target> ParseTarget(absl::string_view json) {
  LOWBIT_ASSIGN_OR_RETURN(const Json profile, ParseJson(json));
  return ReadProfile({profile, ""});
}

}  // namespace lowbit
