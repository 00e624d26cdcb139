#ifndef PARAMD_OPTIMIZER_CHANGE_H_
#define PARAMD_OPTIMIZER_CHANGE_H_

#include "optimizer/kernel.h"
#include "proto/paramd.pb.h"

namespace paramd {

// What a push does to one tensor. Every change to stored weights goes through Apply.
struct Change {
  bool is_step() const { return kind == v1::PushRequest::GRADIENT; }
  // Whether the new weights do not depend on the old ones.
  bool replaces() const { return !is_step() && kind != v1::PushRequest::ADD; }
  bool resets_state() const { return kind == v1::PushRequest::ASSIGN_AND_RESET; }

  bool deletes() const { return kind == v1::PushRequest::DELETE; }
  // Whether the operand has optimizer state too, and the push sets the step count.
  bool loads() const { return kind == v1::PushRequest::LOAD || kind == v1::PushRequest::LOAD_ROWS; }

  // Each run's `gradient` is the operand.
  void Apply(const Batch& batch) const;

  v1::PushRequest::Kind kind = v1::PushRequest::GRADIENT;
  v1::ElementType type = v1::FLOAT32;
  Step step;  // Only for a gradient.
};

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_CHANGE_H_
