// The attributes of any op as Python's objects.
#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "lowbit/tools/python/classes.h"

namespace lowbit::python {
namespace {

struct AttributeGetter {
  template <typename T>
  nb::object operator()(T* field) const {
    return Get(*field);
  }
  nb::object operator()(const EnumField& field) const {
    return Get(std::string(field.names[*field.value]));
  }

  template <typename T>
  static nb::object Get(const T& value) {
    return nb::cast(value, nb::rv_policy::copy);
  }
  template <typename T>
  static nb::object Get(const std::optional<T>& value) {
    return value ? Get(*value) : nb::none();
  }
  static nb::object Get(const Ints& values) {
    return Get(std::vector(values.begin(), values.end()));
  }
  static nb::object Get(ElementType type) {
    return type == ElementType::kUnknown ? nb::none() : Get(std::string(ToString(type)));
  }
  static nb::object Get(const Tensor& tensor) {
    return tensor ? nb::object(ViewArray(tensor).cast()) : nb::none();
  }
  static nb::object Get(const Body& body) {
    if (!body.graph) return nb::none();
    return nb::make_tuple(SharedModel{std::make_shared<Model>(Model{*body.graph})},
                          Get(body.captures));
  }
  static nb::object Get(const std::vector<OpaqueAttribute>& attributes) {
    nb::dict all;
    for (const auto& [name, value] : attributes) {
      all[name.c_str()] = std::visit([](const auto& held) { return Get(held); }, value);
    }
    return all;
  }
};

// Throws nb::cast_error for an object of the wrong kind.
struct AttributeSetter {
  nb::handle given;

  template <typename T>
  void operator()(T* field) const {
    Set(*field);
  }
  void operator()(const EnumField& field) const {
    const auto* found = absl::c_find(field.names, nb::cast<std::string>(given));
    if (found == field.names.end()) {
      throw StatusError(Invalid("expected one of ", absl::StrJoin(field.names, ", ")));
    }
    *field.value = found - field.names.begin();
  }

  template <typename T>
  void Set(T& value) const {
    value = nb::cast<T>(given);
  }
  template <typename T>
  void Set(std::optional<T>& value) const {
    value.reset();
    if (!given.is_none()) Set(value.emplace());
  }
  void Set(Ints& values) const {
    const auto list = nb::cast<std::vector<int64_t>>(given);
    values.assign(list.begin(), list.end());
  }
  void Set(ElementType& type) const {
    type = given.is_none() ? ElementType::kUnknown : ToElementType(nb::cast<std::string>(given));
  }
  void Set(Tensor& tensor) const { tensor = given.is_none() ? Tensor() : CopyTensor(given); }
  void Set(Body& body) const {
    const auto [model, captures] = nb::cast<std::pair<SharedModel, std::vector<int64_t>>>(given);
    body = {{model.model, &model.model->graph}, {captures.begin(), captures.end()}};
  }
  void Set(std::vector<OpaqueAttribute>& attributes) const {
    attributes.clear();
    for (const auto& [name, value] : nb::cast<nb::dict>(given)) {
      attributes.push_back(ToOpaqueAttribute(nb::cast<std::string>(name), value));
    }
  }
};

}  // namespace

OpaqueAttribute ToOpaqueAttribute(std::string name, nb::handle value) {
  OpaqueAttribute attribute = {std::move(name)};
  const auto fits = [&](auto empty) {
    try {
      AttributeSetter{value}.Set(empty);
      attribute.value = std::move(empty);
      return true;
    } catch (const nb::cast_error&) {
      return false;
    }
  };
  const bool found = nb::isinstance(value, nb::module_::import_("numpy").attr("ndarray"))
                         ? fits(Tensor())
                         : fits(int64_t{}) || fits(0.0) || fits(std::string()) || fits(Ints()) ||
                               fits(std::vector<double>()) || fits(std::vector<std::string>()) ||
                               fits(Body());
  if (!found)
    throw StatusError(
        Invalid("attribute ", attribute.name, " cannot be ", nb::repr(value).c_str()));
  return attribute;
}

nb::dict AttributesOf(const Op& op) {
  nb::dict attributes;
  for (const Field& field : op.fields()) {
    attributes[std::string(field.name).c_str()] = std::visit(AttributeGetter(), field.value);
  }
  return attributes;
}

Op WithAttributes(const Op& op, const nb::dict& attributes) {
  if (attributes.size() == 0) return op;
  const auto set = [&](const FieldList& fields) {
    for (const auto& [key, value] : attributes) {
      const auto name = nb::cast<std::string>(key);
      const auto field = std::ranges::find(fields, name, &Field::name);
      if (field == fields.end()) {
        const auto print = [](std::string* out, const Field& f) { absl::StrAppend(out, f.name); };
        return Invalid("there is no attribute ", name, "; it has ",
                       fields.empty() ? "none" : absl::StrJoin(fields, ", ", print));
      }
      try {
        std::visit(AttributeSetter{value}, field->value);
      } catch (const nb::cast_error&) {
        return Invalid(name, " cannot be ", nb::repr(value).c_str());
      } catch (const StatusError& error) {
        return Within(name, error.status);
      }
    }
    return absl::OkStatus();
  };
  return OrThrow(
      op.Edited([&](const FieldList& fields) { return Within(op.name(), set(fields)); }));
}

Op FindOp(const std::string& name) {
  const std::shared_ptr<const Registry> registry = InstalledRegistry();
  const Op* op = registry->ops.Find(name);
  if (op == nullptr)
    throw StatusError(Invalid("no op is named '", name, "'; lowbit.ops() lists them"));
  return *op;
}

}  // namespace lowbit::python
