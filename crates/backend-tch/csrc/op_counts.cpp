// Counts libtorch operations and scalar reads. Compiled only with the `testing` feature.

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <atomic>
#include <string_view>

namespace {

thread_local int call_depth;
std::atomic<uint64_t> operation_count, scalar_read_count;

// Counts top-level calls that do not return a view.
std::unique_ptr<at::ObserverContext> on_call_start(const at::RecordFunction &call) {
  auto schema = call.operator_schema();
  auto alias = schema && !schema->returns().empty() ? schema->returns()[0].alias_info() : nullptr;
  bool is_view = alias && !alias->isWrite() && std::string_view(call.name()) != "aten::to";
  operation_count += call_depth++ == 0 && !is_view;
  scalar_read_count += std::string_view(call.name()) == "aten::_local_scalar_dense" && call_depth <= 2;
  return nullptr;
}

void on_call_end(const at::RecordFunction &, at::ObserverContext *) { call_depth--; }

} // namespace

// Writes the operation count and the scalar read count to `counts`. Counting starts with the first call.
extern "C" void mcctl_read_op_counts(uint64_t *counts) {
  static auto handle =
      at::addGlobalCallback(at::RecordFunctionCallback(on_call_start, on_call_end).scopes({at::RecordScope::FUNCTION}));
  (void)handle;
  counts[0] = operation_count;
  counts[1] = scalar_read_count;
}
