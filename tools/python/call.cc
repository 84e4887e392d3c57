#include "lowbit/tools/python/call.h"

#include <mutex>

namespace lowbit::python {
namespace {

struct Installed {
  std::mutex mutex;
  std::shared_ptr<const Registry> registry = std::make_shared<Registry>(Registry::Standard());
};

// Never destroyed, since it may hold Python's objects.
Installed& TheInstalled() {
  static auto* installed = new Installed;
  return *installed;
}

}  // namespace

std::shared_ptr<const Registry> InstalledRegistry() {
  const std::lock_guard lock(TheInstalled().mutex);
  return TheInstalled().registry;
}

void InstallRegistry(Registry registry) {
  std::shared_ptr<const Registry> other = std::make_shared<Registry>(std::move(registry));
  const std::lock_guard lock(TheInstalled().mutex);
  TheInstalled().registry.swap(other);
}

ProgressCallback Call::progress() {
  return [this](const Progress&) {
    // The evaluator's threads report before each op, and serve no other call.
    if (std::this_thread::get_id() != caller_) current_ = this;
    if (!raised_ && std::this_thread::get_id() == caller_ && Clock::now() >= next_) {
      IntoPython([] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
      }).IgnoreError();
      next_ = Clock::now() + kInterval;
    }
    return raised_ ? absl::CancelledError("interrupted") : absl::OkStatus();
  };
}

LoadOptions Call::load_options() {
  LoadOptions options;
  options.ops = &registry_->ops;
  options.formats = &registry_->formats;
  options.read_file = [this](const std::string& path) { return ReadFile(path, progress()); };
  return options;
}

SaveOptions Call::save_options() {
  return {.threads = threads_, .progress = progress(), .formats = &registry_->formats};
}

Pipeline Call::pipeline(const Rewrites& rules) {
  Registry registry = *registry_;
  for (auto rule = rules.rbegin(); rule != rules.rend(); ++rule) {
    if (registry.FindRewrite(rule->name) != nullptr) {
      throw StatusError(Invalid("two rewrites are named ", rule->name));
    }
    registry.rewrites.insert(registry.rewrites.begin(), *rule);
  }
  return Pipeline(std::move(registry), threads_, progress());
}

void Call::Check(const absl::Status& status) const {
  if (raised_) std::rethrow_exception(exception_);
  if (!status.ok()) throw StatusError(status);
}

absl::Status Call::IntoPython(absl::FunctionRef<void()> work) {
  Call* const call = current_;
  if (call != nullptr && call->raised_) return absl::CancelledError("interrupted");
  const nb::gil_scoped_acquire gil;
  try {
    work();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    if (call == nullptr) return absl::UnknownError(error.what());
    if (!call->raised_) call->exception_ = std::current_exception();
    call->raised_ = true;
    return absl::CancelledError("interrupted");
  }
}

}  // namespace lowbit::python
