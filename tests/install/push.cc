// Links the client, and pushes.

#include <iostream>
#include <vector>

#include "client/client.h"
#include "proto/status_macros.h"

namespace {

absl::Status Push(const char* address, const char* name) {
  ASSIGN_OR_RETURN(paramd::Client client, paramd::Client::Connect(address));
  std::vector<float> weights = {1};
  RETURN_IF_ERROR(client.Create(paramd::Parameter(name, {1}, weights, paramd::SGD({.lr = 0.25}))));
  return client.Push(name, weights);
}

}  // namespace

int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape)
  const absl::Status status = Push(argv[1], argv[2]);
  std::cout << status << "\n";
  return status.ok() ? 0 : 1;
}
