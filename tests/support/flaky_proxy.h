#ifndef PARAMD_TESTS_SUPPORT_FLAKY_PROXY_H_
#define PARAMD_TESTS_SUPPORT_FLAKY_PROXY_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>

#include "proto/base/descriptor.h"
#include "proto/net/address.h"

namespace paramd::testing {

// Forwards TCP connections on loopback. About once in `period` reads, it throws away what it has
// read, be it a request or a reply, and cuts the connection.
class FlakyProxy {
 public:
  FlakyProxy(const std::string& target, int period, uint64_t seed);

  const std::string& address() const { return address_; }
  int replies_dropped() const { return replies_dropped_; }

 private:
  void Serve(const std::stop_token& stop, int period, uint64_t seed);

  const Address target_;
  Descriptor listener_;
  std::string address_;
  std::atomic<int> replies_dropped_ = 0;
  std::jthread thread_;
};

}  // namespace paramd::testing

#endif  // PARAMD_TESTS_SUPPORT_FLAKY_PROXY_H_
