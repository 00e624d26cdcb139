#include "client/ctl/certificates.h"

#include <arpa/inet.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <array>
#include <memory>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/bytes.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"

namespace paramd::ctl {
namespace {

template <auto kFree>
struct Free {
  void operator()(auto* object) const { kFree(object); }
};
using Bio = std::unique_ptr<BIO, Free<BIO_free>>;
using Certificate = std::unique_ptr<X509, Free<X509_free>>;
using Key = std::unique_ptr<EVP_PKEY, Free<EVP_PKEY_free>>;
using Extensions = std::vector<std::pair<int, std::string>>;

Bio Reading(const std::string& text) {
  return Bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

template <typename Write>
std::string Written(const Write& write) {
  const Bio bio(BIO_new(BIO_s_mem()));
  write(bio.get());
  char* text = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(bio.get(), &text));
  return {text, size};
}

// Without an issuer, it signs itself.
absl::StatusOr<Identity> Make(const std::string& name, int days, Extensions extensions,
                              X509* issuer, EVP_PKEY* issuer_key) {
  constexpr int64_t kClockSkewSeconds = 3600;
  const Key key(EVP_EC_gen("P-256"));
  const Certificate certificate(X509_new());
  X509* const made = certificate.get();
  if (issuer == nullptr) issuer = made;
  bool ok = key != nullptr && X509_set_version(made, X509_VERSION_3) == 1 &&
            ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), RandomId()) == 1 &&
            X509_gmtime_adj(X509_getm_notBefore(made), -kClockSkewSeconds) != nullptr &&
            X509_time_adj_ex(X509_getm_notAfter(made), days, 0, nullptr) != nullptr &&
            X509_NAME_add_entry_by_txt(
                X509_get_subject_name(made), "CN", MBSTRING_UTF8,
                reinterpret_cast<const uint8_t*>(name.substr(0, ub_common_name).c_str()), -1, -1,
                0) == 1 &&
            X509_set_issuer_name(made, X509_get_subject_name(issuer)) == 1 &&
            X509_set_pubkey(made, key.get()) == 1;
  X509V3_CTX context;
  X509V3_set_ctx(&context, issuer, made, nullptr, nullptr, 0);
  extensions.insert(extensions.end(), {{NID_subject_key_identifier, "hash"},
                                       {NID_authority_key_identifier, "keyid:always"}});
  for (const auto& [kind, value] : extensions) {
    const std::unique_ptr<X509_EXTENSION, Free<X509_EXTENSION_free>> extension(
        X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str()));
    ok = ok && extension != nullptr && X509_add_ext(made, extension.get(), -1) == 1;
  }
  if (!ok || X509_sign(made, issuer_key == nullptr ? key.get() : issuer_key, EVP_sha256()) == 0) {
    return absl::InternalError(
        absl::StrCat("OpenSSL cannot make the certificate of ", Quoted(name)));
  }
  return Identity{Written([&](BIO* bio) { PEM_write_bio_X509(bio, made); }), Written([&](BIO* bio) {
                    PEM_write_bio_PrivateKey(bio, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
                  })};
}

}  // namespace

absl::StatusOr<Identity> MakeAuthority() {
  return Make("paramd authority " + MakeToken().substr(0, 8), 3650,
              {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
               {NID_key_usage, "critical,keyCertSign,cRLSign"}},
              nullptr, nullptr);
}

absl::StatusOr<Identity> Issue(const Identity& authority, const std::string& name,
                               const std::vector<std::string>& hosts, int days) {
  const Certificate issuer(
      PEM_read_bio_X509(Reading(authority.certificate).get(), nullptr, nullptr, nullptr));
  const Key key(PEM_read_bio_PrivateKey(Reading(authority.key).get(), nullptr, nullptr, nullptr));
  if (issuer == nullptr || key == nullptr || X509_check_private_key(issuer.get(), key.get()) != 1) {
    return absl::InvalidArgumentError(
        "the authority's certificate and key cannot be read, or are no pair");
  }
  Extensions extensions = {
      {NID_basic_constraints, "critical,CA:FALSE"},
      {NID_key_usage, "critical,digitalSignature"},
      {NID_ext_key_usage, hosts.empty() ? "clientAuth" : "serverAuth,clientAuth"}};
  const auto add_name = [](std::string* out, const std::string& host) {
    in6_addr unused{};
    absl::StrAppend(
        out,
        inet_pton(AF_INET, host.c_str(), &unused) + inet_pton(AF_INET6, host.c_str(), &unused) > 0
            ? "IP:"
            : "DNS:",
        host);
  };
  if (!hosts.empty())
    extensions.emplace_back(NID_subject_alt_name, absl::StrJoin(hosts, ",", add_name));
  return Make(name, days, std::move(extensions), issuer.get(), key.get());
}

std::string MakeToken() {
  std::array<uint8_t, 24> bytes{};
  CHECK_EQ(RAND_bytes(bytes.data(), bytes.size()), 1);
  return absl::BytesToHexString(AsText(AsBytes(bytes)));
}

}  // namespace paramd::ctl
