#include "server/store/pages.h"

#include <algorithm>

namespace paramd {

size_t Pages::Freeze(PageSink& sink, uint32_t tensor) {
  const MutexLock lock(mu);
  frozen_.assign((used_ + page_bytes_ - 1) / page_bytes_, true);
  frozen_bytes_ = used_;
  sink_ = &sink;
  tensor_ = tensor;
  return used_;
}

bool Pages::SaveOne() {
  const MutexLock lock(mu);
  while (!frozen_.empty() && !frozen_.back()) frozen_.pop_back();
  if (frozen_.empty()) return false;
  Save(frozen_.size() - 1);
  frozen_.pop_back();
  return !frozen_.empty();
}

void Pages::Thaw() {
  const MutexLock lock(mu);
  frozen_.clear();
}

void Pages::Save(size_t page) {
  const size_t bytes = std::min(page_bytes_, frozen_bytes_ - (page * page_bytes_));
  sink_->Take(tensor_, block_, {pages_[page], bytes});
  frozen_[page] = false;
}

}  // namespace paramd
