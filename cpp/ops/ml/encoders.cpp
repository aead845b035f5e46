// The operators of ai.onnx.ml that look values up, or that take or give maps.

#include <charconv>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "ops/ml/predictor.h"
#include "ops/support/indexing.h"
#include "ops/support/lookup.h"
#include "ops/support/scratch.h"
#include "ops/tensor/distinct.h"

namespace graphkiln::ml {
namespace {

// Keys and their values. One more value, at the end, is for everything else.
struct Table {
  Lookup keys;
  Tensor values;

  Table(const Tensor& given_keys, const Tensor& given_values, const Attributes& attributes)
      : keys(given_keys), values(Tensor::empty(given_values.dtype, {keys.size() + 1})) {
    require(given_values.count() == keys.size(), "it has ", keys.size(), " keys, but ",
            given_values.count(), " values");
    const Tensor fallback = converted(default_for(values.dtype, attributes), values.dtype);
    require(fallback.count() == 1, "its default must be one value");
    copy_elements(values.dtype, given_values.data, values.data, keys.size());
    copy_elements(values.dtype, fallback.data, values.at(keys.size()), 1);
  }

  static Tensor default_for(DType dtype, const Attributes& attributes) {
    if (attributes.has("default_tensor")) return attributes.get<Tensor>("default_tensor");
    if (is(dtype, Floats)) return Tensor::scalar(attributes.real("default_float", -0.0F));
    if (is(dtype, Strings))
      return Tensor::scalar(std::string(attributes.text("default_string", "_Unused")));
    return Tensor::scalar(attributes.integer("default_int64", -1));
  }
};

// LabelEncoder and CategoryMapper. The older forms map both ways between strings and integers.
class Encoding {
 public:
  explicit Encoding(const Attributes& attributes) {
    const Tensor strings = list_among(attributes, {"classes_strings", "cats_strings"});
    if (!strings) {
      tables_.emplace_back(
          required_list(attributes, {"keys_tensor", "keys_strings", "keys_int64s", "keys_floats"}),
          required_list(attributes,
                        {"values_tensor", "values_strings", "values_int64s", "values_floats"}),
          attributes);
      return;
    }
    Ints positions(strings.count());
    std::iota(positions.begin(), positions.end(), 0);
    const Tensor integers = Tensor::of(attributes.ints("cats_int64s", positions));
    tables_.emplace_back(strings, integers, attributes);
    tables_.emplace_back(integers, strings, attributes);
  }

  const Table& from(DType input) const {
    return input == DType::String ? tables_[0] : tables_.back();
  }
  bool goes_both_ways() const { return tables_.size() > 1; }

 private:
  std::vector<Table> tables_;
};

void infer_encoder(Inference& rule) {
  const auto encoding = prepared<Encoding>(rule.node);
  if (rule.dtype(0) == DType::Undefined && encoding->goes_both_ways()) return;
  rule.set_type(0, encoding->from(rule.dtype(0)).values.dtype);
  infer_same_shape(rule);
}

void encode(Call& call) {
  const auto encoding = prepared<Encoding>(call.node);
  const auto& [keys, values] = encoding->from(call.in(0).dtype);
  take(values, {values.shape, 0}, keys.find(call.in(0)), call.out());
}

struct Categories : Lookup {
  explicit Categories(const Attributes& attributes)
      : Lookup(required_list(attributes, {"cats_strings", "cats_int64s"})) {}
};

void infer_one_hot(Inference& rule) {
  rule.set_type(0, DType::Float32);
  Dims shape = rule.shape(0);
  shape.emplace_back(prepared<Categories>(rule.node)->size());
  rule.set_shape(std::move(shape));
}

void one_hot(Call& call) {
  const auto categories = prepared<Categories>(call.node);
  const bool allows_unknown = call.attributes.flag("zeros", true);
  const Ints positions = categories->find(call.in(0));
  const int64_t width = categories->size();
  parallel_ranges(std::ssize(positions), width, [&](int64_t begin, int64_t end) {
    float* row = call.out().as<float>() + begin * width;
    zero_elements(DType::Float32, row, (end - begin) * width);
    for (int64_t i = begin; i < end; ++i, row += width) {
      require(positions[i] < width || allows_unknown, "a value is in none of its categories");
      if (positions[i] < width) row[positions[i]] = 1;
    }
  });
}

struct Labels {
  Tensor keys;
  explicit Labels(const Attributes& attributes)
      : keys(required_list(attributes, {"classlabels_strings", "classlabels_int64s"})) {}
};

void infer_zip_map(Inference& rule) {
  rule.out() = {.dtype = DType::Sequence, .item = DType::Map};
  const Dims& shape = rule.shape(0);
  const int64_t keys = prepared<Labels>(rule.node)->keys.count();
  require((shape.size() == 1 || shape.size() == 2) && !differ(shape.back(), keys),
          "its input has shape ", shape, ", but needs rows of ", keys);
}

void zip_map(Call& call) {
  const Tensor keys = prepared<Labels>(call.node)->keys;
  const Tensor values = call.in(0).retained();
  const int64_t rows = values.rank() == 2 ? values.shape[0] : 1;
  expect_scratch({rows, kTensorOverhead});
  std::vector<Tensor> maps;
  maps.reserve(rows);
  cancellable_for(rows, [&](int64_t i) {
    std::vector<Tensor> entries(2);
    entries[0] = keys;
    entries[1] = {values.dtype, keys.shape, values.at(i * keys.count()), values.owner};
    maps.push_back(Tensor::container(DType::Map, std::move(entries)));
  });
  call.set(0, Tensor::container(DType::Sequence, std::move(maps)));
}

// Numbers and strings convert both ways here.
Tensor recast(const Tensor& list, DType dtype) {
  if (list.count() == 0) return Tensor::empty(dtype, {0});
  if (is(list.dtype, Strings) == is(dtype, Strings)) return converted(list, dtype);
  if (is(dtype, Strings)) {
    std::vector<std::string> texts;
    for (const double number : list.to_doubles()) texts.push_back(std::to_string(number));
    return Tensor::of(texts);
  }
  std::vector<double> values;
  for (const std::string& text : list.span<std::string>()) {
    const char* end = text.data() + text.size();
    const auto [stop, problem] = std::from_chars(text.data(), end, values.emplace_back());
    require(problem == std::errc() && stop == end, quote(text), " is not a number");
  }
  return converted(Tensor::of(values), dtype);
}

// Fills a row with zeros, and then with a map's values. Those placed past its end are left out.
void scatter(const Tensor& values, const Ints& places, const Tensor& row) {
  zero_elements(row.dtype, row.data, row.count());
  const Tensor typed = recast(values, row.dtype);
  dispatch_storage(row.dtype, [&, width = row.count()]<class T>() {
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      if (places[i] < width) elements_of<T>(row)[places[i]] = elements_of<T>(typed)[i];
    }
  });
}

const std::vector<Tensor>& map_in(const Call& call) { return call.in(0).items(); }

struct Vocabulary : Lookup {
  explicit Vocabulary(const Attributes& attributes)
      : Lookup(required_list(attributes, {"string_vocabulary", "int64_vocabulary"})) {}
};

void infer_dict_vectorizer(Inference& rule) {
  const DType item = rule.in(0).item;
  rule.out() = {is(item, Tensors) ? item : DType::Float32,
                Dims{1, prepared<Vocabulary>(rule.node)->size()}};
}

void dict_vectorizer(Call& call) {
  scatter(map_in(call)[1], prepared<Vocabulary>(call.node)->find(map_in(call)[0]), call.out());
}

bool is_sparse(const Attributes& attributes) {
  return choice(attributes, "map_form", {"DENSE", "SPARSE"}) == 1;
}

void infer_cast_map(Inference& rule) {
  const std::array types{DType::Float32, DType::String, DType::Int64};
  rule.set_type(
      0, types.at(choice(rule.attributes, "cast_to", {"TO_FLOAT", "TO_STRING", "TO_INT64"})));
  rule.set_shape(
      {1, is_sparse(rule.attributes) ? rule.attributes.integer("max_map", 1) : Dim::unknown()});
}

void cast_map(Call& call) {
  const Ints keys = map_in(call)[0].to_ints();
  if (is_sparse(call.attributes)) {
    for (const int64_t key : keys) require(key >= 0, "its map has the negative key ", key);
    if (call.out().dtype == DType::String)
      cancellable_fill(call.out().as<std::string>(), call.out().count(), std::string("0"));
    return scatter(map_in(call)[1], keys, call.out());
  }
  Ints ranks(keys.size());
  distinct_elements(map_in(call)[0]).number(ranks.data());
  scatter(map_in(call)[1], ranks, call.allocate(0, {1, std::ssize(keys)}));
}

const Operators registered{
    {.name = "ai.onnx.ml.LabelEncoder",
     .types = Numbers | Strings,
     .infer = infer_encoder,
     .kernel = encode,
     .expand = prepare<Encoding>},
    {.name = "ai.onnx.ml.CategoryMapper",
     .types = Integers | Strings,
     .infer = infer_encoder,
     .kernel = encode,
     .expand = prepare<Encoding>},
    {.name = "ai.onnx.ml.OneHotEncoder",
     .types = Numbers | Strings,
     .infer = infer_one_hot,
     .kernel = one_hot,
     .expand = prepare<Categories>},
    {.name = "ai.onnx.ml.ZipMap",
     .types = Floats,
     .infer = infer_zip_map,
     .kernel = zip_map,
     .expand = prepare<Labels>},
    {.name = "ai.onnx.ml.DictVectorizer",
     .types = Containers,
     .infer = infer_dict_vectorizer,
     .kernel = dict_vectorizer,
     .expand = prepare<Vocabulary>},
    {.name = "ai.onnx.ml.CastMap",
     .types = Containers,
     .infer = infer_cast_map,
     .kernel = cast_map},
};

}  // namespace
}  // namespace graphkiln::ml
