#pragma once

#include <type_traits>
#include <utility>

namespace graphkiln {

template <class Signature>
class FunctionRef;

// A borrowed callable: two pointers and no allocation.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class F>
    requires std::is_invocable_r_v<Result, const F&, Arguments...>
  FunctionRef(const F& function)
      : object_(&function), call_([](const void* object, Arguments... arguments) -> Result {
          return (*static_cast<const F*>(object))(std::forward<Arguments>(arguments)...);
        }) {}

  Result operator()(Arguments... arguments) const {
    return call_(object_, std::forward<Arguments>(arguments)...);
  }

 private:
  const void* object_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace graphkiln
