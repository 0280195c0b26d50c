// Handlers for XLA's FFI, which know nothing of hlow.
#include <atomic>
#include <chrono>
#include <cstring>
#include <optional>
#include <sstream>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Longs = ffi::Buffer<ffi::S64>;
using Ints = ffi::Buffer<ffi::S32>;
#define HANDLER XLA_FFI_DEFINE_HANDLER_SYMBOL

static ffi::Error Scale(float by, Floats x, ffi::Result<Floats> y) {
  for (size_t i = 0; i < x.element_count(); i++) y->typed_data()[i] = by * x.typed_data()[i];
  return ffi::Error::Success();
}
HANDLER(scale, Scale, ffi::Ffi::Bind().Attr<float>("by").Arg<Floats>().Ret<Floats>());

static ffi::Error Write(const std::string &text, Any out) {
  if (text.size() > out.element_count()) return ffi::Error::Internal("too long: " + text);
  std::memset(out.untyped_data(), 0, out.element_count());
  std::memcpy(out.untyped_data(), text.data(), text.size());
  return ffi::Error::Success();
}

// Spells out a dictionary as the C records have it, with each value's bytes in hexadecimal.
static void Spell(const XLA_FFI_Attrs &attrs, std::ostream &out) {
  auto bytes = [&](const void *data, size_t count) {
    for (size_t i = 0; i < count; i++) out << std::hex << +static_cast<const uint8_t *>(data)[i] << '.';
  };
  for (int64_t n = 0; n < attrs.size; n++) {
    out << std::string(attrs.names[n]->ptr, attrs.names[n]->len) << '=';
    void *value = attrs.attrs[n];
    if (attrs.types[n] == XLA_FFI_AttrType_DICTIONARY) {
      out << '{', Spell(*static_cast<XLA_FFI_Attrs *>(value), out), out << '}';
    } else if (attrs.types[n] == XLA_FFI_AttrType_STRING) {
      auto *span = static_cast<XLA_FFI_ByteSpan *>(value);
      out << "text ", bytes(span->ptr, span->len);
    } else if (attrs.types[n] == XLA_FFI_AttrType_SCALAR) {
      auto *scalar = static_cast<XLA_FFI_Scalar *>(value);
      out << "scalar " << scalar->dtype << ' ';
      bytes(scalar->value, ffi::ByteWidth(static_cast<ffi::DataType>(scalar->dtype)));
    } else {
      auto *array = static_cast<XLA_FFI_Array *>(value);
      out << "array " << array->dtype << ' ';
      bytes(array->data, array->size * ffi::ByteWidth(static_cast<ffi::DataType>(array->dtype)));
    }
    out << ';';
  }
}

static ffi::Error Nothing() { return ffi::Error::Success(); }
HANDLER(nothing, Nothing, ffi::Ffi::Bind());

extern "C" XLA_FFI_Error *attributes(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start) return nothing(frame);
  std::ostringstream text;
  Spell(frame->attrs, text);
  Write(text.str(), Any(static_cast<XLA_FFI_Buffer *>(frame->rets.rets[0])));
  return nullptr;
}

static ffi::Error Describe(ffi::RemainingArgs args, ffi::RemainingRets rets) {
  std::ostringstream text;
  auto spell = [&](Any x) {
    text << static_cast<int>(x.element_type()) << '[';
    for (int64_t size : x.dimensions()) text << size << ',';
    bool is_aligned = !x.element_count() || reinterpret_cast<uintptr_t>(x.untyped_data()) % 64 == 0;
    text << (is_aligned ? "] " : "] unaligned ");
  };
  for (size_t n = 0; n < args.size(); n++) spell(*args.get<Any>(n));
  for (size_t n = 0; n < rets.size(); n++) spell(**rets.get<Any>(n));
  return Write(text.str(), **rets.get<Any>(0));
}
HANDLER(describe, Describe, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

static ffi::Error CopyBytes(int64_t count, Any x, ffi::Result<Any> y) {
  std::memcpy(y->untyped_data(), x.untyped_data(), count);
  return ffi::Error::Success();
}
HANDLER(copy_bytes, CopyBytes, ffi::Ffi::Bind().Attr<int64_t>("count").Arg<Any>().Ret<Any>());

static ffi::Error AddPlace(Floats x, ffi::Result<Floats> y) {
  if (x.typed_data() != y->typed_data()) return ffi::Error::InvalidArgument("not in place");
  for (size_t i = 0; i < x.element_count(); i++) y->typed_data()[i] += i;
  return ffi::Error::Success();
}
HANDLER(add_place, AddPlace, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());

static ffi::Error Fail(Ints code, ffi::Result<Ints> out) {
  *out->typed_data() = 7;
  if (!*code.typed_data()) return ffi::Error::Success();
  return ffi::Error(static_cast<ffi::ErrorCode>(*code.typed_data()), "as asked");
}
HANDLER(fail, Fail, ffi::Ffi::Bind().Arg<Ints>().Ret<Ints>());

// State

extern "C" {
std::atomic<int> alive;
}
template <int>
struct Counter {
  static inline ffi::TypeId id = {};
  static inline ffi::TypeInfo info = ffi::MakeTypeInfo<Counter>();
  explicit Counter(int start) : value(start) { alive++; }
  ~Counter() { alive--; }
  std::atomic<int> value;
};
using Lasting = Counter<0>;
using Brief = Counter<1>;
extern "C" void *type_part(int n) {
  void *parts[] = {&Lasting::id, &Lasting::info, &Brief::id, &Brief::info};
  return parts[n];
}

static ffi::ErrorOr<std::unique_ptr<Lasting>> Start(int32_t start) {
  if (start < 0) return ffi::Unexpected(ffi::Error(ffi::ErrorCode::kOutOfRange, "a negative start"));
  return std::make_unique<Lasting>(start);
}
HANDLER(start, Start, ffi::Ffi::BindInstantiate().Attr<int32_t>("start"));

static ffi::Error Count(Lasting *state, ffi::Result<Ints> out) {
  *out->typed_data() = state->value++;
  return ffi::Error::Success();
}
HANDLER(count, Count, ffi::Ffi::Bind().Ctx<ffi::State<Lasting>>().Ret<Ints>());

static ffi::ErrorOr<std::unique_ptr<Brief>> Double(Lasting *state) {
  return std::make_unique<Brief>(2 * state->value);
}
HANDLER(prepare, Double, ffi::Ffi::BindPrepare().Ctx<ffi::State<Lasting>>());

static ffi::ErrorOr<std::unique_ptr<Brief>> Next(Brief *state) { return std::make_unique<Brief>(state->value + 1); }
HANDLER(initialize, Next, ffi::Ffi::BindInitialize().Ctx<ffi::Prepared<Brief>>());

static ffi::Error Report(Brief *state, ffi::Result<Ints> out) {
  *out->typed_data() = state->value;
  return ffi::Error::Success();
}
HANDLER(report, Report, ffi::Ffi::Bind().Ctx<ffi::Initialized<Brief>>().Ret<Ints>());

// Services

static ffi::Future Square(ffi::ThreadPool pool, Floats x, ffi::Result<Floats> y) {
  ffi::CountDownPromise promise(x.element_count());
  ffi::Future future(promise);
  for (size_t i = 0; i < x.element_count(); i++) {
    pool.Schedule([promise, from = x.typed_data() + i, to = y->typed_data() + i]() mutable {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      *to = *from * *from;
      promise.CountDown(*from < 0 ? ffi::Error::InvalidArgument("a negative element") : ffi::Error::Success());
    });
  }
  return future;
}
HANDLER(square, Square, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Ret<Floats>());

// Gives how many callers were inside at once, which holding the GIL would keep at one.
static ffi::Error Meet(Ints wanted, ffi::Result<Ints> out) {
  static std::atomic<int> arrived;
  int party = *wanted.typed_data(), first = arrived++ / party * party;
  for (int n = 0; n < 20000 && arrived < first + party; n++) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  *out->typed_data() = std::min(arrived - first, party);
  return ffi::Error::Success();
}
HANDLER(meet, Meet, ffi::Ffi::Bind().Arg<Ints>().Ret<Ints>());

static ffi::Error Where(ffi::RunId run, int32_t ordinal, ffi::ThreadPool pool, Any, ffi::Result<Ints> out) {
  int32_t values[] = {static_cast<int32_t>(run.run_id), ordinal, static_cast<int32_t>(pool.num_threads())};
  std::memcpy(out->typed_data(), values, sizeof values);
  return ffi::Error::Success();
}
HANDLER(where, Where,
        ffi::Ffi::Bind().Ctx<ffi::RunId>().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::ThreadPool>().Arg<Any>().Ret<Ints>());

static ffi::Error Scratch(ffi::ScratchAllocator scratch, int64_t size, ffi::Result<Ints> out) {
  std::optional<void *> memory = scratch.Allocate(size, 4096);
  if (memory) std::memset(*memory, 1, size);
  *out->typed_data() = memory ? reinterpret_cast<uintptr_t>(*memory) % 4096 : -1;
  return ffi::Error::Success();
}
HANDLER(scratch, Scratch, ffi::Ffi::Bind().Ctx<ffi::ScratchAllocator>().Attr<int64_t>("size").Ret<Ints>());

static ffi::Error WithStream(void *, ffi::Result<Ints>) { return ffi::Error::Success(); }
HANDLER(with_stream, WithStream, ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void *>>().Ret<Ints>());

static ffi::Error WithData(Lasting *, ffi::Result<Ints>) { return ffi::Error::Success(); }
HANDLER(with_data, WithData, ffi::Ffi::Bind().Ctx<ffi::UserData<Lasting>>().Ret<Ints>());

// The older interface. A status is this type inside XLA.

extern "C" void old_difference(float *out, const float **in) {
  for (int i = 0; i < 6; i++) out[i] = in[0][i] - in[1][i];
}

extern "C" void old_pair(int32_t **out, const int32_t **in, std::optional<std::string> *status) {
  *out[0] = *in[0] + 1, *out[1] = *in[0] - 1;
  if (*in[0] < 0) *status = "a negative operand, in a message too long for a string's own room";
}

extern "C" void old_text(char *out, const void **, const char *text, size_t length, std::optional<std::string> *) {
  std::memcpy(out, text, length);
}
