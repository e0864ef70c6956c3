#include "fiber.h"

#include <ucontext.h>

// AddressSanitizer would take each jump for an exception that unwinds the stack.
#define RIDGELINE_JUMPS [[gnu::noinline, gnu::no_sanitize_address]]

namespace ridgeline::simulator {
namespace {

struct Start {
  void (*body)();
  Continuation *own, creator;
} start;

// The builtins must not be in one function.
RIDGELINE_JUMPS void jump(Continuation& to) { __builtin_longjmp(to.words, 1); }

void enter() {
  const auto body = start.body;
  switch_to(*start.own, start.creator);
  body();
}

RIDGELINE_JUMPS void visit(const ucontext_t& context) {
  if (__builtin_setjmp(start.creator.words) == 0) setcontext(&context);
}

}  // namespace

RIDGELINE_JUMPS void switch_to(Continuation& from, Continuation& to) {
  if (__builtin_setjmp(from.words) == 0) jump(to);
}

Fiber::Fiber(void (*body)()) {
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, enter, 0);
  start = {body, &place, {}};
  visit(context);
}

}  // namespace ridgeline::simulator
