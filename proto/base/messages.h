// Values as error messages and logs show them.

#ifndef PARAMD_PROTO_BASE_MESSAGES_H_
#define PARAMD_PROTO_BASE_MESSAGES_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace paramd {

// Returns a user's text in quotes, shortened and escaped, so that it is safe in a log or a message.
std::string Quoted(std::string_view text);

// Returns a size as people read it, such as "1.5 GiB".
std::string HumanBytes(uint64_t bytes);

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_MESSAGES_H_
