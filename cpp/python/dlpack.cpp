#include "python/dlpack.h"

#include <nanobind/ndarray.h>

#include <array>

#include "backends/device/backend.h"
#include "python/gil.h"

namespace graphkiln {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr int kOtherDevice = 12;  // DLPack's kDLExtDev

constexpr auto kCodes = std::to_array<std::pair<DType, Code>>({
    {DType::Bool, Code::Bool},
    {DType::Int8, Code::Int},
    {DType::Int16, Code::Int},
    {DType::Int32, Code::Int},
    {DType::Int64, Code::Int},
    {DType::UInt8, Code::UInt},
    {DType::UInt16, Code::UInt},
    {DType::UInt32, Code::UInt},
    {DType::UInt64, Code::UInt},
    {DType::Float16, Code::Float},
    {DType::Float32, Code::Float},
    {DType::Float64, Code::Float},
    {DType::BFloat16, Code::Bfloat},
    {DType::Complex64, Code::Complex},
    {DType::Complex128, Code::Complex},
});

nb::dlpack::dtype described(const std::pair<DType, Code>& entry) {
  return {static_cast<uint8_t>(entry.second), static_cast<uint8_t>(8 * size_of(entry.first)), 1};
}

// What the PyTorch of each kind of device calls it.
int dlpack_type(std::string_view kind) {
  if (kind == "cpu") return nb::device::cpu::value;
  if (kind == "hygon") return nb::device::rocm::value;
  const bool is_cuda = kind == "nvidia" || kind == "metax" || kind == "iluvatar";
  return is_cuda ? nb::device::cuda::value : kOtherDevice;
}

// The memory of a result that another library holds.
struct Loan {
  std::shared_ptr<void> memory;
  std::shared_ptr<const device::Queue> queue;
};

// The next run may take the memory, so the borrower's own streams must have finished with it.
void end_loan(void* held) noexcept {
  const Unlocked unlocked;  // this may wait for another thread's run
  const std::unique_ptr<Loan> loan(static_cast<Loan*>(held));
  try {
    loan->queue->drain();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next run reports a broken device
  }
}

}  // namespace

Tensor from_dlpack(nb::handle value, const Device* device, nb::list& keep) {
  if (value.is_none() || Py_TYPE(value.ptr())->tp_name == std::string_view("numpy.ndarray"))
    return {};
  const Locked locked;
  const nb::module_ convert = nb::module_::import_("graphkiln._base.convert");
  if (!nb::cast<bool>(convert.attr("is_on_device")(value))) return {};
  require(device != nullptr, "it is on a device, but the model runs on the CPU");
  using Array = nb::ndarray<nb::ro, nb::c_contig>;
  Array array;
  require(nb::try_cast(convert.attr("resolved")(value), array, false),
          "DLPack does not give it as a contiguous tensor");
  const auto [kind, index] = device->identity();
  require(array.device_type() == dlpack_type(kind) && array.device_id() == index,
          "it is on DLPack's device (", array.device_type(), ", ", array.device_id(),
          "), but the model runs on (", dlpack_type(kind), ", ", index, ")");
  const auto* entry = std::ranges::find(kCodes, array.dtype(), described);
  require(entry != kCodes.end(), "its type cannot be passed on a device");
  require(array.ndim() <= kMaxRank, "it has more than ", kMaxRank, " axes");
  Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  if (count_of(shape) == 0) return Tensor::empty(entry->first, std::move(shape));
  keep.append(
      nb::capsule(new Array(array), [](void* held) noexcept { delete static_cast<Array*>(held); }));
  return {entry->first, std::move(shape), const_cast<void*>(array.data()), device->owner(nullptr)};
}

nb::object to_dlpack(const Tensor& tensor) {
  const auto* entry = std::ranges::find(kCodes, tensor.dtype, &std::pair<DType, Code>::first);
  if (entry == kCodes.end())
    unsupported("a result of type ", tensor.dtype, " cannot stay on the device");
  const auto& queue = static_cast<const device::PluginBackend*>(Device::of(tensor))->queue();
  const auto& [kind, index] = queue->identity;
  const nb::capsule owner(new Loan{tensor.owner, queue}, end_loan);
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  return nb::cast(nb::ndarray<nb::array_api>(tensor.data, shape.size(), shape.data(), owner,
                                             nullptr, described(*entry), dlpack_type(kind), index));
}

}  // namespace graphkiln
