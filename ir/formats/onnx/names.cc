// Gives each value and node of a program a name of its own, and each constant one initializer.
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/formats/equal_tensors.h"
#include "lowbit/ir/formats/onnx/program.h"

namespace lowbit::onnx {
namespace {

// A large table is mostly outside the cache, so keys are announced this many places early.
constexpr size_t kLookAhead = 16;

// Points the users of equal constants at the first, and returns those that remain.
std::vector<ValueId> MergeConstants(Program& program) {
  std::vector<ValueId> constants;
  std::vector<ValueId> merged(program.wires.size(), kNoValue);
  EqualTensors equals;
  std::vector<ValueId> first;  // By the number that equal tensors share.
  for (int i = 0; i < std::ssize(program.wires); ++i) {
    Wire& wire = program.wires[i];
    if (!wire.is_live || wire.operand.constant == nullptr) continue;
    const int number = equals.NumberOf(*wire.operand.constant);
    if (number == std::ssize(first)) first.push_back(ValueId{i});
    if (first[number] == ValueId{i} || wire.is_port || program.for_qonnx) {
      constants.push_back(ValueId{i});
      continue;
    }
    merged[i] = first[number];
    wire.is_live = false;
  }
  for (ProgramNode& node : program.nodes) {
    for (ValueId& input : node.inputs) {
      if (input != kNoValue && merged[Index(input)] != kNoValue) input = merged[Index(input)];
    }
  }
  return constants;
}

// The first to wish for a name gets it. The rest get theirs with a number.
void MakeUnique(const std::vector<absl::string_view*>& names, Program& program) {
  absl::flat_hash_set<absl::string_view> taken;
  taken.reserve(names.size());
  std::vector<absl::string_view*> refused;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i + kLookAhead < names.size()) taken.prefetch(*names[i + kLookAhead]);
    absl::string_view* name = names[i];
    if (name->empty() || !taken.insert(*name).second) refused.push_back(name);
  }
  // Each ends in a number of its own, so these cannot equal each other.
  int64_t number = 0;
  for (absl::string_view* name : refused) {
    std::string made;
    do {
      made = absl::StrCat(name->empty() ? "t" : *name, "_", number++);
    } while (taken.contains(made));
    *name = program.Keep(made);
  }
}

}  // namespace

std::vector<ValueId> AssignNames(Program& program) {
  std::vector<ValueId> constants = MergeConstants(program);
  std::vector<absl::string_view*> names;
  std::vector<bool> listed(program.wires.size());
  const auto list = [&](int index) {
    if (!program.wires[index].is_live || listed[index]) return;
    listed[index] = true;
    names.push_back(&program.wires[index].name);
  };
  for (const Port& port : program.graphs[0].inputs) list(Index(port.wire));
  for (const Port& port : program.graphs[0].outputs) list(Index(port.wire));
  for (int i = 0; i < std::ssize(program.wires); ++i) list(i);
  MakeUnique(names, program);

  names.clear();
  for (ProgramNode& node : program.nodes) {
    if (node.is_live && !node.name.empty()) names.push_back(&node.name);
  }
  MakeUnique(names, program);
  return constants;
}

}  // namespace lowbit::onnx
