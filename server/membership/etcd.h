#ifndef PARAMD_SERVER_MEMBERSHIP_ETCD_H_
#define PARAMD_SERVER_MEMBERSHIP_ETCD_H_

#include <memory>
#include <string>
#include <vector>

#include "proto/net/credentials.h"
#include "proto/net/network.h"
#include "server/membership/metadata_store.h"

namespace paramd {

struct EtcdOptions {
  // Empty for a cluster without etcd.
  std::vector<std::string> endpoints;
  // What all of the cluster's keys start with, before a slash.
  std::string prefix = "/paramd";
  Credentials credentials;
};

// It keeps to one connection until that fails, and then goes on to the next endpoint or address.
std::unique_ptr<MetadataStore> MakeEtcdMetadataStore(const EtcdOptions& options, Network& network);

}  // namespace paramd

#endif  // PARAMD_SERVER_MEMBERSHIP_ETCD_H_
