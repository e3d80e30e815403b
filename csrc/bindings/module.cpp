// The Python bindings of the kernels. Each instruction set is a module of its own, so no code is
// shared between them.
#include <unistd.h>

#include "bindings/capsule.h"
#include "bindings/schedule.h"
#include "plan/validate.h"
#include "runtime/run.h"

namespace py = pybind11;

namespace sdc {
namespace {

std::unique_ptr<Plan> make_plan(py::handle graph) {
  return std::make_unique<Plan>(read<Graph>(graph, "graph"));
}

bool can_run_direct(py::handle graph) {
  // A whole network is not worth reading.
  return py::len(graph.attr("nodes")) <= kMostDirectNodes &&
         fits_direct(read<Graph>(graph, "graph"));
}

// For each node: its units, and into how many shares a team divides those and its channels.
py::list thread_grids(const Plan& plan) {
  py::list grids;
  for (const NodePlan& node : plan.nodes) {
    const ThreadGrid& grid = node.threads;
    grids.append(py::make_tuple(grid.units, grid.position_shares, grid.channel_shares));
  }
  return grids;
}

// Lets other threads run Python meanwhile.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python ends a daemon thread that wakes during shutdown by unwinding its stack, which would
      // abort the process from here. The thread waits for the process to end instead.
      while (true)
        pause();
    }
  }

 private:
  PyThreadState* state_;
};

// The addresses of the plan's tensors, or of the gradients of those that it trains.
std::vector<float*> addresses(const Plan& plan, const Capsules& capsules, bool grads) {
  const Graph& graph = plan.graph;
  const char* name = grads ? "tensor gradient" : "tensor";
  std::vector<float*> found(graph.tensor_needs_grad.size());
  for (int index = 0; index < graph.size(); ++index) {
    const Node& node = graph.nodes[index];
    for (int tensor : node.tensors()) {
      if (tensor < 0 || (grads && !graph.trains(tensor)))
        continue;
      const int per_channel = tensor == node.weight ? plan.nodes[index].weight.row_size : 1;
      found[tensor] =
          capsules.at(tensor, found.size(), name).floats(node.channels * per_channel, name);
    }
  }
  return found;
}

ImageTensor view(const Graph& graph, const ChannelRuns& runs, const Capsule& capsule,
                 const char* name) {
  const Grid& grid = graph.nodes[runs[0].value].grid;
  return capsule.images({graph.batch, count_channels(runs), grid.height, grid.width},
                        graph.direct_rows > 0, name);
}

// Of the inputs, or of the gradients of those that need one.
std::vector<ImageTensor> input_views(const Plan& plan, const Capsules& capsules, bool grads) {
  const Graph& graph = plan.graph;
  const char* name = grads ? "input gradient" : "input";
  std::vector<ImageTensor> views(graph.inputs);
  for (int i = 0; i < graph.inputs; ++i) {
    if (!grads || graph.nodes[i].needs_grad)
      views[i] = view(graph, plan.input_runs[i], capsules.at(i, views.size(), name), name);
  }
  return views;
}

// Of the outputs, or of those of their gradients that are present.
std::vector<ImageTensor> output_views(const Graph& graph, const Capsules& capsules, bool grads) {
  std::vector<ImageTensor> views(graph.outputs.size());
  for (size_t i = 0; i < views.size(); ++i) {
    const Capsule& capsule = capsules.at(i, views.size(), "output");
    if (!grads || capsule.present())
      views[i] = view(graph, graph.outputs[i], capsule, "output");
  }
  return views;
}

void require_dtype_of(const ImageTensor& input, const std::vector<ImageTensor>& others) {
  for (const ImageTensor& other : others) {
    if (other.data && other.bfloat16 != input.bfloat16)
      throw std::invalid_argument("all images must have the same dtype");
  }
}

// What Python passes, and keeps alive while the kernels run.
struct CallCapsules {
  const Capsules inputs;
  const Capsules& tensors;
  const Capsules outputs;  // Or their gradients.
  const Capsule statistics;
  const Capsule saved;
  const Capsule workspace;
  // Only in backward.
  const Capsules* input_grads = nullptr;
  const Capsules* tensor_grads = nullptr;
  bool keeps_saved = false;
};

int check_and_run(const Plan& plan, const CallCapsules& given) {
  const bool backward = given.input_grads != nullptr;
  Arguments arguments;
  arguments.backward = backward;
  arguments.keeps_saved = given.keeps_saved;
  arguments.inputs = input_views(plan, given.inputs, /*grads=*/false);
  arguments.outputs = output_views(plan.graph, given.outputs, /*grads=*/backward);
  arguments.tensors = addresses(plan, given.tensors, /*grads=*/false);
  arguments.statistics = given.statistics.floats(2 * plan.statistics, "statistics");
  arguments.saved = given.saved.bytes(saved_bytes(plan), "saved");
  arguments.workspace =
      given.workspace.bytes(workspace_bytes(plan, backward, given.keeps_saved), "workspace");
  if (backward) {
    arguments.input_grads = input_views(plan, *given.input_grads, /*grads=*/true);
    arguments.tensor_grads = addresses(plan, *given.tensor_grads, /*grads=*/true);
  }
  if (plan.graph.direct_rows) {
    require_dtype_of(arguments.inputs[0], arguments.outputs);
    require_dtype_of(arguments.inputs[0], arguments.input_grads);
  }
  const WithoutGil without_gil;
  return run(plan, arguments);
}

int forward(const Plan& plan, const py::iterable& inputs, const Capsules& tensors,
            const py::iterable& outputs, py::handle statistics, py::handle saved,
            py::handle workspace) {
  return check_and_run(plan, {.inputs = Capsules(inputs),
                              .tensors = tensors,
                              .outputs = Capsules(outputs),
                              .statistics = Capsule(statistics),
                              .saved = Capsule(saved),
                              .workspace = Capsule(workspace)});
}

int backward(const Plan& plan, const py::iterable& inputs, const Capsules& tensors,
             const py::iterable& output_grads, py::handle statistics, py::handle saved,
             py::handle workspace, const py::iterable& input_grads,
             const py::iterable& tensor_grads, bool keeps_saved) {
  const Capsules for_inputs(input_grads);
  const Capsules for_tensors(tensor_grads);
  return check_and_run(plan, {.inputs = Capsules(inputs),
                              .tensors = tensors,
                              .outputs = Capsules(output_grads),
                              .statistics = Capsule(statistics),
                              .saved = Capsule(saved),
                              .workspace = Capsule(workspace),
                              .input_grads = &for_inputs,
                              .tensor_grads = &for_tensors,
                              .keeps_saved = keeps_saved});
}

}  // namespace
}  // namespace sdc

PYBIND11_MODULE(SDC_MODULE, module) {
  using namespace sdc;
  module.attr("LANES") = kLanes;
  module.attr("ALIGNMENT") = kAlignment;
  module.attr("ENUM_MEMBERS") = enum_members();
  module.def("can_run_direct", can_run_direct);
  py::class_<Capsules>(module, "Capsules", py::module_local()).def(py::init<py::iterable>());
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan))
      .def("saved_bytes", saved_bytes)
      .def("workspace_bytes", workspace_bytes)
      .def("thread_grids", thread_grids)
      .def("forward", forward)
      .def("backward", backward);
}
