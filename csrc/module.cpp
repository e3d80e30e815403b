// The Python bindings. Each instruction set is a module of its own, so no code is shared between
// them.
#include <pybind11/stl.h>

#include "capsule.h"
#include "run.h"

namespace py = pybind11;

namespace sdc {
namespace {

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

std::vector<Run> read_runs(py::handle sequence) {
  std::vector<Run> runs;
  for (const auto& [value, channel, count] : sequence.cast<std::vector<std::array<int, 3>>>())
    runs.push_back({value, channel, count});
  return runs;
}

Node read_node(py::handle object) {
  const auto number = [&](const char* name) { return field<int>(object, name); };
  const auto grid = field<std::array<int, 4>>(object, "grid");
  const int activation = number("activation");
  if (activation < 0 || activation >= kActivations)
    throw std::invalid_argument("unknown activation");
  return {.op = Op(number("op")),
          .channels = number("channels"),
          .grid = {grid[0], grid[1], grid[2], grid[3]},
          .sources = read_runs(object.attr("sources")),
          .columns = field<std::vector<int>>(object, "columns"),
          .kernel = number("kernel"),
          .stride = number("stride"),
          .pad_top = number("pad_top"),
          .pad_left = number("pad_left"),
          .groups = number("groups"),
          .norm = Norm(number("norm")),
          .eps = field<float>(object, "eps"),
          .activation = Activation(activation),
          .weight = number("weight"),
          .bias = number("bias"),
          .scale = number("scale"),
          .shift = number("shift"),
          .mean = number("mean"),
          .variance = number("variance"),
          .needs_grad = field<bool>(object, "needs_grad"),
          .keep = field<bool>(object, "keep"),
          .uncached = kFillsCacheLines && field<bool>(object, "uncached")};
}

std::unique_ptr<Plan> make_plan(const py::object& schedule) {
  Graph graph;
  graph.batch = field<int>(schedule, "batch");
  graph.pass_images = field<int>(schedule, "pass_images");
  graph.teams = field<int>(schedule, "teams");
  graph.members = field<int>(schedule, "members");
  graph.inputs = field<int>(schedule, "inputs");
  graph.direct_rows = field<int>(schedule, "direct_rows");
  const auto tiles = field<std::array<int, 2>>(schedule, "tiles");
  graph.lanes = {tiles[0], tiles[1]};
  for (py::handle node : schedule.attr("nodes")) graph.nodes.push_back(read_node(node));
  for (py::handle stage : schedule.attr("stages")) {
    graph.stages.push_back({{field<int>(stage, "begin"), field<int>(stage, "end")},
                            field<std::vector<int>>(stage, "cuts"),
                            field<bool>(stage, "projects")});
  }
  for (py::handle runs : schedule.attr("outputs")) graph.outputs.push_back(read_runs(runs));
  graph.tensor_needs_grad = field<std::vector<bool>>(schedule, "tensor_needs_grad");
  return std::make_unique<Plan>(std::move(graph));
}

// Holds a list of tensors for as long as kernels may use them. Frozen weights keep theirs.
struct Tensors {
  explicit Tensors(const py::iterable& capsules) {
    for (py::handle capsule : capsules)
      items.emplace_back(py::reinterpret_borrow<py::object>(capsule));
  }
  const Capsule& at(size_t index, size_t count, const char* name) const {
    if (items.size() != count)
      throw std::invalid_argument(std::string("wrong number of ") + name + "s");
    return items[index];
  }
  std::vector<Capsule> items;
};

// The addresses of the plan's tensors, or of the gradients of those that it trains.
std::vector<float*> addresses(const Plan& plan, const Tensors& tensors, bool grads) {
  const Graph& graph = plan.graph;
  std::vector<float*> found(graph.tensor_needs_grad.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    for (int tensor : {node.weight, node.bias, node.scale, node.shift, node.mean, node.variance}) {
      if (grads ? !graph.trains(tensor) : tensor < 0) continue;
      const int64_t size =
          node.channels * (tensor == node.weight ? plan.nodes[index].weight_row : 1);
      const char* name = grads ? "tensor gradient" : "tensor";
      found[tensor] = tensors.at(tensor, found.size(), name).floats(size, name);
    }
  }
  return found;
}

Images view(const Graph& graph, const std::vector<Run>& runs, const Capsule& capsule,
            const char* name) {
  const Grid& grid = graph.nodes[runs[0].value].grid;
  return capsule.images({graph.batch, count_channels(runs), grid.height, grid.width},
                        graph.direct_rows > 0, name);
}

// `buffers` are the statistics and the saved bytes.
void check_and_run(const Plan& plan, const Tensors& inputs, const Tensors& tensors,
                   const Tensors& outputs, const Tensors& buffers, const py::buffer& workspace,
                   const Tensors* input_grads, const Tensors* tensor_grads) {
  const Graph& graph = plan.graph;
  const bool backward = input_grads != nullptr;
  Arguments arguments;
  for (int i = 0; i < graph.inputs; ++i) {
    const auto checked = [&](const Tensors& list, const char* name) {
      return view(graph, plan.input_runs[i], list.at(i, graph.inputs, name), name);
    };
    arguments.inputs.push_back(checked(inputs, "input"));
    if (backward)
      arguments.input_grads.push_back(
          graph.nodes[i].needs_grad ? checked(*input_grads, "input gradient") : Images{});
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const Capsule& output = outputs.at(i, graph.outputs.size(), "output");
    const bool absent = backward && !output.present();
    arguments.outputs.push_back(absent ? Images{}
                                       : view(graph, graph.outputs[i], output, "output"));
  }
  for (const auto* list : {&arguments.outputs, &arguments.input_grads})
    for (const Images& other : *list)
      if (graph.direct_rows && other.data && other.bfloat16 != arguments.inputs[0].bfloat16)
        throw std::invalid_argument("all images must have the same dtype");
  arguments.tensors = addresses(plan, tensors, false);
  if (backward) arguments.tensor_grads = addresses(plan, *tensor_grads, true);
  arguments.statistics = buffers.at(0, 2, "buffer").floats(2 * plan.statistics, "statistics");
  arguments.saved = buffers.items[1].bytes(saved_bytes(plan), kAlignment, "saved");
  const py::buffer_info space = workspace.request(true);
  if (!PyBuffer_IsContiguous(space.view(), 'C') ||
      space.size * space.itemsize < workspace_bytes(plan, backward) ||
      reinterpret_cast<uintptr_t>(space.ptr) % kAlignment)
    throw std::invalid_argument("workspace must be contiguous, aligned and large enough");
  arguments.workspace = space.ptr;
  py::gil_scoped_release released;
  run(plan, arguments, backward);
}

// For each node, how many pieces of channels each thread of a team gets.
std::vector<std::vector<int64_t>> thread_loads(const Plan& plan) {
  std::vector<std::vector<int64_t>> loads;
  for (int index = plan.graph.inputs; index < int(plan.nodes.size()); ++index) {
    const NodePlan& node = plan.nodes[index];
    const Stage& stage = plan.graph.stages[node.stage];
    const Node& op = plan.graph.nodes[index];
    const int across = op.is_depthwise() ? op.source_channels() : op.channels;
    auto& load = loads.emplace_back(plan.graph.members);
    for (int member = 0; member < plan.graph.members; ++member) {
      const int strip = member % node.strips, share = member / node.strips;
      const int64_t positions = Range{0, node.pieces}.part(strip, node.strips).size();
      for (int slice = 0; slice < stage.slices(); ++slice) {
        const bool whole = stage.is_projection(index);
        const Range channels =
            whole ? Range{0, across} : stage.slice(slice) * (across / stage.width());
        load[member] += positions * channels.part(share, node.shares).size();
      }
    }
  }
  return loads;
}

}  // namespace
}  // namespace sdc

PYBIND11_MODULE(SDC_MODULE, module) {
  using namespace sdc;
  module.attr("LANES") = kLanes;
  py::class_<Tensors>(module, "Tensors", py::module_local()).def(py::init<py::iterable>());
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan))
      .def("saved_bytes", saved_bytes)
      .def("workspace_bytes", workspace_bytes)
      .def("thread_loads", thread_loads)
      .def("forward",
           [](const Plan& plan, const py::iterable& inputs, const Tensors& tensors,
              const py::iterable& outputs, const py::iterable& buffers,
              const py::buffer& workspace) {
             check_and_run(plan, Tensors(inputs), tensors, Tensors(outputs), Tensors(buffers),
                           workspace, nullptr, nullptr);
           })
      .def("backward", [](const Plan& plan, const py::iterable& inputs, const Tensors& tensors,
                          const py::iterable& output_grads, const py::iterable& buffers,
                          const py::buffer& workspace, const py::iterable& input_grads,
                          const py::iterable& tensor_grads) {
        const Tensors for_inputs(input_grads), for_tensors(tensor_grads);
        check_and_run(plan, Tensors(inputs), tensors, Tensors(output_grads), Tensors(buffers),
                      workspace, &for_inputs, &for_tensors);
      });
}
