#ifndef PARAMD_SERVER_RUNTIME_CREDENTIAL_FILES_H_
#define PARAMD_SERVER_RUNTIME_CREDENTIAL_FILES_H_

#include "proto/net/credentials.h"
#include "server/runtime/problems.h"

namespace paramd {

// Returns a reader of credentials that goes on with what it last read while their disk hangs. Every
// call checks a token, so otherwise the whole shard would hang too.
Credentials::Reader MakeCredentialReader(Problems& problems);

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_CREDENTIAL_FILES_H_
