// As much of PyTorch as gpurt's hooks meet: its exception types, and a caller that catches them.
#include <memory>
#include <string>

namespace c10 {
template <class T>
class LazyValue {};

int live_errors = 0;

struct Error : std::exception {
  Error(std::string, std::shared_ptr<const LazyValue<std::string>> = nullptr, const void* = nullptr);
  ~Error() override { live_errors--; }
  const char* what() const noexcept override { return message.c_str(); }
  std::string message;
  std::shared_ptr<const LazyValue<std::string>> backtrace;
};

Error::Error(std::string text, std::shared_ptr<const LazyValue<std::string>> trace, const void*)
    : message(std::move(text)), backtrace(std::move(trace)) {
  live_errors++;
}

struct OutOfMemoryError : Error {};
}  // namespace c10

// Calls `hook`, and gives its result or what it threw, as text.
extern "C" const char* call(size_t (*hook)(size_t, size_t, size_t), size_t a, size_t b, size_t c) {
  static thread_local std::string outcome;
  try {
    outcome = std::to_string(hook(a, b, c));
  } catch (const c10::OutOfMemoryError& error) {
    outcome = std::string("OutOfMemoryError: ") + error.what();
  } catch (const c10::Error& error) {
    outcome = std::string("Error: ") + error.what();
  }
  return c10::live_errors == 0 ? outcome.c_str() : "an exception was not destroyed once";
}
