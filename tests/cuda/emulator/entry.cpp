// Makes a library of the kernel KERNEL_NAME in KERNEL_FILE, whose one parameter is a struct.
#include KERNEL_FILE

namespace emulator {

template <class Parameter>
Parameter parameter_of(void (*)(Parameter));
using Parameter = decltype(parameter_of(firstword::cuda::KERNEL_NAME));

__attribute__((no_sanitize("thread"))) static void run(const void* parameter) {
  firstword::cuda::KERNEL_NAME(*static_cast<const Parameter*>(parameter));
}

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];
extern "C" __attribute__((visibility("default")))
const Entry entry{run, sizeof(Parameter), __ehdr_start, _end};

}  // namespace emulator
