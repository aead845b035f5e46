// With BACKTRACE=ON, a crash prints the native stack, with files and lines, before the process
// ends.

#include <cxxabi.h>
#include <elfutils/libdwfl.h>
#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr std::array kFatalSignals{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
constexpr int kMostFrames = 64;
constexpr unsigned kSecondsToPrint = 30;

std::array<struct sigaction, NSIG> previous_actions;

void print_frame(Dwfl* process, int number, Dwarf_Addr address) {
  Dwfl_Module* module = dwfl_addrmodule(process, address);
  const char* symbol = module ? dwfl_module_addrname(module, address) : nullptr;
  char* readable = symbol ? abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr) : nullptr;
  std::fprintf(stderr, "  #%-2d %s", number, readable ? readable : symbol ? symbol : "?");
  std::free(readable);

  int line = 0;
  Dwfl_Line* source = module ? dwfl_module_getsrc(module, address) : nullptr;
  if (const char* file = dwfl_lineinfo(source, nullptr, &line, nullptr, nullptr, nullptr)) {
    std::fprintf(stderr, " at %s:%d", file, line);
  }
  std::fputc('\n', stderr);
}

void print_stack() {
  // Unlike the standard search for debug files, this one never asks a server.
  static const Dwfl_Callbacks callbacks{
      .find_elf = dwfl_linux_proc_find_elf,
      .find_debuginfo = [](auto...) { return -1; },
  };
  Dwfl* process = dwfl_begin(&callbacks);
  if (!process) return;
  dwfl_linux_proc_report(process, getpid());
  dwfl_report_end(process, nullptr, nullptr);

  std::array<void*, kMostFrames> frames;
  const int count = backtrace(frames.data(), kMostFrames);
  for (int i = 0; i < count; ++i) {
    // A return address belongs to the line after the call.
    print_frame(process, i, reinterpret_cast<Dwarf_Addr>(frames[i]) - 1);
  }
  dwfl_end(process);
}

void on_fatal_signal(int signal) {
  sigaction(signal, &previous_actions[signal], nullptr);
  // libdw allocates, so it may wait forever for a lock that the crashed code holds.
  std::signal(SIGALRM, SIG_DFL);
  alarm(kSecondsToPrint);
  std::fprintf(stderr, "Graphkiln: %s. Native stack, innermost first:\n", strsignal(signal));
  print_stack();
  alarm(0);
  std::raise(signal);
}

[[gnu::constructor]] void install_handlers() {
  struct sigaction action{};
  action.sa_handler = on_fatal_signal;
  action.sa_flags = SA_ONSTACK;
  for (const int signal : kFatalSignals) sigaction(signal, &action, &previous_actions[signal]);
}

}  // namespace
