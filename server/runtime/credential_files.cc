#include "server/runtime/credential_files.h"

#include <map>
#include <memory>
#include <string>

#include "proto/base/environment.h"
#include "proto/base/text.h"
#include "server/runtime/bounded_calls.h"

namespace paramd {
namespace {

// Short, because a change of the files is to count within a second.
constexpr absl::Duration kCacheLife = absl::Milliseconds(250);

class CredentialFiles {
 public:
  explicit CredentialFiles(Problems& problems) : problems_(problems) {}

  absl::StatusOr<std::string> Read(const Path& path) {
    const MutexLock lock(mu_);
    File& file = files_[path];
    if (Now() - file.read < kCacheLife) return file.text;
    absl::StatusOr<std::string> text = calls_.Run("a read", [path] { return ReadTextFile(path); });
    const bool hangs = absl::IsUnavailable(text.status());
    problems_.Set(v1::Problem::CREDENTIALS, hangs ? text.status() : absl::OkStatus());
    if (!hangs || !file.text.ok()) file.text = std::move(text);
    file.read = Now();
    return file.text;
  }

 private:
  struct File {
    absl::StatusOr<std::string> text;
    absl::Time read = absl::InfinitePast();
  };

  Problems& problems_;
  // Well within the silence after which a standby takes over.
  BoundedCalls calls_{"their directory", absl::Milliseconds(500)};
  Mutex mu_;
  std::map<Path, File> files_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

Credentials::Reader MakeCredentialReader(Problems& problems) {
  return [files = std::make_shared<CredentialFiles>(problems)](const Path& path) {
    return files->Read(path);
  };
}

}  // namespace paramd
